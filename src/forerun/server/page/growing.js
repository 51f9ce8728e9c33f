// Shows Markdown that grows at its end. It is cut into sections that later text cannot change, and only the last
// of them is drawn again, so a redraw costs one section however long the reply is.

import { element, patch } from "./dom.js";
import { TAB, render } from "./markdown.js";

const FENCE = /^(?:[ \t>]|[-*+] |\d+[.)] )*(`{3,}(?!.*`)|~{3,})(.*)/;
const MAY_CONTINUE_LIST = /^(?:\s|(?:[-*+]|\d+[.)]?)(?:\s|$))/;

export class GrowingMarkdown {
  node = element("div", { className: "markdown" });
  #last = this.node.appendChild(element("div"));
  #start = 0; // of the last section
  #length = 0;

  /** `text` must begin with the text of the call before. */
  update(text, drafted) {
    if (text.length === this.#length) return;
    this.#length = text.length;
    sections(text.slice(this.#start)).forEach((section, at, all) => {
      patch(this.#last, render(section, drafted, this.#start));
      if (at === all.length - 1) return;
      this.#start += section.length;
      this.#last = this.node.appendChild(element("div"));
    });
  }
}

/** Cuts after blank lines, but not within a fence or a list. The sections' lengths add up to the text's. */
function sections(text) {
  const cut = [""];
  let fence = null;
  let afterBlank = false;
  for (const line of text.split(/(?<=\n)/)) {
    if (afterBlank && !fence && !MAY_CONTINUE_LIST.test(line)) cut.push("");
    const [, marks, info] = line.match(FENCE) ?? [];
    if (marks && !fence) fence = marks;
    else if (marks?.startsWith(fence) && !info.trim()) fence = null;
    cut[cut.length - 1] += fence && !marks ? line.replaceAll("\t", TAB) : line;
    afterBlank = !line.trim();
  }
  return cut;
}
