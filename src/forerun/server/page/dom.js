// Builds and updates elements. Strings become text nodes: nothing on this page parses HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

export function iconButton(icon, label, onclick) {
  const [svg, use] = ["svg", "use"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.ariaHidden = "true";
  use.setAttribute("href", `#icon-${icon}`);
  svg.append(use);
  return element("button", { type: "button", className: `icon ${icon}`, title: label, ariaLabel: label, onclick }, [svg]);
}

/** `read` is given the button, and returns the text. */
export function copyButton(label, read) {
  const button = iconButton("copy", label, async () => {
    await copy(read(button));
    const use = button.querySelector("use");
    use.setAttribute("href", "#icon-done");
    setTimeout(() => use.setAttribute("href", "#icon-copy"), 1200);
    announce("Copied");
  });
  return button;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // A page that another machine serves over plain HTTP has no clipboard API.
    const focused = document.activeElement;
    const holder = document.body.appendChild(element("textarea", { value: text, className: "unseen" }));
    holder.select();
    document.execCommand("copy");
    holder.remove();
    focused.focus();
  }
}

/** Speaks to screen readers only. */
export function announce(text) {
  byId("announcer").textContent = text;
}

export function notify(text) {
  byId("notice").textContent = text;
}

export function submitOnEnter(textarea) {
  textarea.addEventListener("keydown", (event) => {
    // Safari ends a composition before the Enter that confirms it arrives, but gives that key the code 229.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
    event.preventDefault();
    textarea.form.requestSubmit();
  });
}

/** Gives `parent` these children, but keeps the nodes that match, so that a selection or a click outlives a redraw. */
export function patch(parent, children) {
  const present = [...parent.childNodes];
  children.forEach((child, at) => {
    const old = present[at];
    if (!old) parent.append(child);
    else if (old.isEqualNode(child)) return;
    else if (old instanceof Text && child instanceof Text && child.data.startsWith(old.data)) {
      old.appendData(child.data.slice(old.length));
    } else if (old.cloneNode().isEqualNode(child.cloneNode())) patch(old, [...child.childNodes]);
    else old.replaceWith(child);
  });
  for (const old of present.slice(children.length)) old.remove();
}
