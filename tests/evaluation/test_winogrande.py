import pytest

from forerun.errors import InputError
from forerun.evaluation import winogrande

HEADER = "index,sentence,option1,option2,answer\n"
ROWS = "0,The _ is deep.,Po,Alps,1\n1,The _ are high.,Po,Alps,2\n"


@pytest.mark.parametrize(
    "text",
    [
        ROWS.replace("1\n", "1E+00\n").replace("2\n", "2.0\n"),
        ROWS.replace(",", ";").replace("2\n", "2,00\n"),
        "sep=,\n" + HEADER + ROWS,
        "sep=|\n" + ROWS.replace(",", "|"),
        "Winogrande\n\n" + ROWS,
        '"Tasks, 2, of 2024, debiased",,,,\n,,,,\n' + HEADER + ROWS,
        "Winogrande, debiased\n" + (HEADER + ROWS).replace(",", ";"),
    ],
)
def test_a_spreadsheets_file_holds_the_clean_files_tasks(text):
    assert [task[1:] for task in winogrande.read(text)] == [task[1:] for task in winogrande.read(ROWS)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Title\n0,The _ is deep.,Po\n" + ROWS, "line 2 must have 5 fields"),
        ("Title\n" + ROWS + "Total\n", "line 4 must have 5 fields"),
        (ROWS.replace("2\n", "2.5\n"), "line 2 must have the answer 1 or 2"),
    ],
)
def test_a_damaged_task_is_not_taken_for_a_title(text, cause):
    with pytest.raises(InputError, match=cause):
        winogrande.read(text)
