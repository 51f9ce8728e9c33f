"""The prompts that speculation is measured on, by category."""

import json
import random
import re
from collections import defaultdict
from pathlib import Path

Prompts = list[tuple[str, str]]  # category and text

_WHOLE_CATEGORIES = "translation", "summarization", "qa", "math_reasoning", "rag"

_CODE = '''\
def summarize_orders(orders, tax_rate=0.2):
    """Return the total, the average and the largest of the paid orders."""
    paid = [order for order in orders if order["status"] == "paid"]
    if not paid:
        return {"total": 0.0, "average": 0.0, "largest": None}
    total = 0.0
    largest = paid[0]
    for order in paid:
        amount = sum(item["price"] * item["quantity"] for item in order["items"])
        if order.get("coupon"):
            amount -= min(order["coupon"]["value"], amount)
        order["amount"] = round(amount * (1 + tax_rate), 2)
        total += order["amount"]
        if order["amount"] > largest["amount"]:
            largest = order
    return {"total": total, "average": total / len(paid), "largest": largest["id"]}


def print_report(orders):
    summary = summarize_orders(orders)
    print(f"Total: {summary['total']:.2f}")
    print(f"Average: {summary['average']:.2f}")
    if summary["largest"] is not None:
        print(f"Largest order: {summary['largest']}")
'''

_PROSE = """\
The harbour town wakes early. Before sunrise the fishing boats slip past the breakwater, and by the time the bakery \
opens its shutters the first crates of mackerel are already on the quay. Most visitors arrive in July, when the ferry \
runs twice a day, but those who live here will tell you that the best month is October. The water is still warm, the \
cafes have room again, and the path along the cliffs is dry enough to walk in ordinary shoes. The museum, which \
occupies the old customs house, keeps a collection of charts and letters from the years when the town traded salt for \
timber. It is run by volunteers and closes whenever there is a wedding. Behind it a steep lane climbs to the chapel, \
from which you can see three lighthouses on a clear evening. The council has talked for years about building a larger \
car park, but nobody can agree on where it should go, and so the streets remain narrow, crowded and very pleasant."""


def edits() -> Prompts:
    """Tasks whose answer is mostly a copy of the prompt."""
    typos = _PROSE.replace("already", "allready").replace("collection", "colection").replace("pleasant", "plesant")
    sentences = re.split(r"(?<=\.) ", _PROSE)
    random.Random(1).shuffle(sentences)
    rename = "Rename the variable `paid` to `settled` in this code. Reply with the whole code and nothing else."
    reformat = "Write this text out again as a bulleted list, with one sentence in each bullet. Change no word."
    return [
        ("rename", f"{rename}\n\n```python\n{_CODE}```"),
        ("typos", f"Fix the spelling mistakes in this text. Change nothing else, and reply with the text.\n\n{typos}"),
        ("reformat", f"{reformat}\n\n{' '.join(sentences)}"),
    ]


def spec_bench(path: Path, each: int, *, tuning: bool) -> Prompts:
    """First turns, evenly spaced within each of Spec-Bench's six tasks. Tuning and reporting share no prompt."""
    tasks = defaultdict[str, list[str]](list)
    for line in path.read_text(encoding="utf-8").splitlines():
        record = json.loads(line)
        tasks[record["category"] if record["category"] in _WHOLE_CATEGORIES else "conversation"].append(
            record["turns"][0]
        )
    halves = {task: texts[tuning::2] for task, texts in tasks.items()}
    return [(task, texts[len(texts) * index // each]) for task, texts in halves.items() for index in range(each)]
