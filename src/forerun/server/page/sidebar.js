// The list of chats.

import { byId, element, iconButton } from "./dom.js";

const sidebar = byId("sidebar");

export function showChats(chats, current, { open, remove }) {
  const rows = chats.map((chat) => {
    const title = titleOf(chat);
    const ariaCurrent = chat === current ? "true" : null;
    return element("li", {}, [
      element("button", { className: "title", dir: "auto", title, ariaCurrent, onclick: () => open(chat) }, [title]),
      iconButton("delete", `Delete ${title}`, () => confirm(`Delete “${title}”?`) && remove(chat)),
    ]);
  });
  byId("chats").replaceChildren(...rows);
}

/** On a narrow screen it lies over the chat. */
export function closeSidebar() {
  sidebar.togglePopover(false);
}

function titleOf(chat) {
  return chat.messages[0].content.trim().match(/^.{0,60}/u)[0] || "An image";
}
