// Turns Markdown into elements. Only marked's lexer is used, and only the tags named here are ever made.

import { copyButton, element } from "./dom.js";
import { Lexer, Tokenizer } from "./vendor/marked.esm.js";

/** Stands in for a tab in fenced code, which the lexer would turn into spaces. */
export const TAB = "\ufdd0";

const LINK_PROTOCOLS = ["http:", "https:", "mailto:"];
const ESCAPED = { "&amp;": "&", "&lt;": "<", "&gt;": ">", "&quot;": '"', "&#39;": "'" };

/** With these rules off, HTML is plain text. So is a link's definition, which would otherwise vanish. */
class TextTokenizer extends Tokenizer {
  html() {}
  tag() {}
  def() {}
}

/** `drafted` holds ordered [start, end) ranges of a whole reply, in which `source` begins at `offset`. */
export function render(source, drafted, offset) {
  const renderer = () => new Renderer(source, drafted, offset);
  const ended = source.endsWith("\n") ? source : `${source}\n`; // or the lexer misses a fence that is still open
  try {
    return renderer().all(Lexer.lex(ended, { gfm: true, breaks: true, tokenizer: new TextTokenizer() }));
  } catch {
    // Thousands of nested quotes overflow the lexer's stack.
    return [element("p", {}, renderer().text(source))];
  }
}

/** Tokens carry no positions, so a cursor finds each text in the source, in order, to learn whether it was drafted. */
class Renderer {
  #source;
  #offset;
  #drafted;
  #cursor = 0;
  #range = 0; // the first that may end after the cursor

  constructor(source, drafted, offset) {
    this.#source = source;
    this.#drafted = drafted;
    this.#offset = offset;
  }

  all(tokens) {
    return tokens.flatMap((token) => this.#one(token));
  }

  text(text) {
    const runs = [];
    const add = (piece, drafted) => {
      if (runs.at(-1)?.drafted === drafted) runs.at(-1).text += piece;
      else if (piece) runs.push({ text: piece, drafted });
    };
    // Line by line, because the source has indents and quote marks between them.
    for (const line of text.split(/(\n)/)) {
      const found = this.#pass(line);
      let done = 0;
      for (const [start, end] of found < 0 ? [] : this.#draftedIn(this.#offset + found, line.length)) {
        add(line.slice(done, start), false);
        add(line.slice(start, end), true);
        done = end;
      }
      add(line.slice(done), false);
    }
    return runs.map(({ text, drafted }) => {
      const node = new Text(text.replaceAll(TAB, "\t"));
      return drafted ? element("span", { className: "drafted" }, [node]) : node;
    });
  }

  /** Moves the cursor past `text`, and returns where it began, or -1. */
  #pass(text) {
    const found = this.#source.indexOf(text, this.#cursor);
    if (found >= 0) this.#cursor = found + text.length;
    return found;
  }

  *#draftedIn(from, length) {
    const ranges = this.#drafted;
    while (ranges[this.#range]?.[1] <= from) this.#range++;
    for (let at = this.#range; ranges[at]?.[0] < from + length; at++) {
      yield [Math.max(ranges[at][0] - from, 0), Math.min(ranges[at][1] - from, length)];
    }
  }

  #one(token) {
    switch (token.type) {
      case "space":
        return [];
      case "hr":
      case "br":
        return element(token.type);
      case "em":
      case "strong":
      case "del":
      case "blockquote":
        return element(token.type, {}, this.all(token.tokens));
      case "paragraph":
        return element("p", { dir: "auto" }, this.all(token.tokens));
      case "heading": // h1 is the page's own
        return element(`h${Math.min(token.depth + 1, 6)}`, { dir: "auto" }, this.all(token.tokens));
      case "list":
        return this.#list(token);
      case "table":
        return this.#table(token);
      case "code":
        return this.#code(token);
      case "codespan":
        return element("code", {}, this.text(unescaped(token.text)));
      case "escape":
        return this.text(token.raw.slice(1));
      case "link":
      case "image":
        return this.#link(token);
      default:
        return token.tokens ? this.all(token.tokens) : this.text(token.raw);
    }
  }

  #list({ ordered, start, items }) {
    const rows = items.map((item) => {
      this.#pass(item.raw.match(/\S+/)[0]);
      const box = item.task ? [element("input", { type: "checkbox", disabled: true, defaultChecked: item.checked })] : [];
      // Outside a paragraph the lexer gives bare text, which would run together across a blank line.
      const blocks = item.tokens.map((token) => (token.type === "text" ? { ...token, type: "paragraph" } : token));
      return element("li", {}, [...box, ...this.all(blocks)]);
    });
    return ordered ? element("ol", { start }, rows) : element("ul", {}, rows);
  }

  #table({ header, rows, align }) {
    const row = (tag, cells) =>
      element("tr", {}, cells.map((cell, at) => element(tag, { className: align[at] ?? "" }, this.all(cell.tokens))));
    const head = element("thead", {}, [row("th", header)]);
    this.#pass("\n");
    this.#pass("\n"); // the line of dashes
    const body = element("tbody", {}, rows.map((cells) => row("td", cells)));
    return element("div", { className: "table" }, [element("table", {}, [head, body])]);
  }

  #code({ raw, text, lang, codeBlockStyle }) {
    if (codeBlockStyle !== "indented") this.#pass(raw.trimStart().split("\n", 1)[0]);
    const copy = copyButton("Copy code", (button) => button.closest("figure").querySelector("code").textContent);
    const caption = element("figcaption", {}, [element("span", {}, [lang?.split(/\s/, 1)[0] ?? ""]), copy]);
    return element("figure", {}, [caption, element("pre", {}, [element("code", {}, this.text(text))])]);
  }

  /** An image becomes a link: to load it would tell its host whatever the model put in the address. */
  #link(token) {
    const bare = !/^!?\[/.test(token.raw);
    const href = bare ? unescaped(token.href) : token.href;
    if (!isSafe(href)) return this.text(token.raw);
    const label = bare || token.type === "image" ? this.text(unescaped(token.text) || href) : this.all(token.tokens);
    if (!bare) this.#pass(token.raw.slice(token.raw.lastIndexOf("](")));
    return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label);
  }
}

function isSafe(href) {
  try {
    return LINK_PROTOCOLS.includes(new URL(href).protocol);
  } catch {
    return false;
  }
}

/** Undoes the escaping that the lexer applies to some tokens. */
function unescaped(text) {
  return text.replace(/&(?:amp|lt|gt|quot|#39);/g, (entity) => ESCAPED[entity]);
}
