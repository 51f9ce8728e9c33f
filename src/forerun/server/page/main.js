// Which chat is open, which are being answered, and what the controls do.

import { props } from "./api.js";
import { announce, byId, notify, submitOnEnter } from "./dom.js";
import { allChats, deleteChat, findChat, newChat, saveChat, watchChats } from "./history.js";
import { allowImages, hasImages, takeImages } from "./images.js";
import { newReply, receive } from "./reply.js";
import { requestFor, showDefaults } from "./settings.js";
import { closeSidebar, showChats } from "./sidebar.js";
import { showEnd, showMessages, showProgress } from "./transcript.js";

const prompt = byId("prompt");
const running = new Map(); // chat → AbortController; a reply goes on while another chat is open
let current;

function show(chat) {
  current = chat;
  showMessages(chat.messages, running.has(chat), (messages) => answer(chat, messages));
  showControls();
}

function showControls() {
  if (document.activeElement === byId("stop")) prompt.focus();
  byId("send").hidden = running.has(current);
  byId("stop").hidden = !running.has(current);
  showChats(allChats(), current, { open, remove });
  history.replaceState(null, "", current.messages.length ? `#${current.id}` : location.pathname + location.search);
}

function open(chat) {
  show(chat);
  closeSidebar();
  prompt.focus();
}

function remove(chat) {
  stop(chat);
  running.delete(chat);
  deleteChat(chat);
  if (chat === current) show(newChat());
  else showControls();
  byId("new-chat").focus();
}

function stop(chat) {
  running.get(chat)?.abort();
}

function save(chat) {
  notify(saveChat(chat) ? "" : "The browser’s storage is full or off, so this chat is not saved. Delete old chats to make room.");
}

/** Replaces the chat's messages with these, and a reply to them. */
async function answer(chat, messages) {
  stop(chat);
  const controller = new AbortController();
  const reply = newReply();
  const isWanted = () => running.get(chat) === controller; // not once it is deleted or answered anew
  running.set(chat, controller);
  chat.messages = [...messages, reply];
  save(chat);
  show(chat);
  prompt.focus();
  announce("Replying");

  await receive(reply, requestFor(messages), controller.signal, () => isWanted() && chat === current && showProgress());
  if (!isWanted()) return;
  running.delete(chat);
  save(chat);
  if (chat === current) showEnd();
  showControls();
  if (!byId("context").textContent) connect(); // the key may have been given only now
}

let retry;

async function connect() {
  clearTimeout(retry);
  try {
    const { model_alias: name, default_generation_settings: defaults, modalities } = await props();
    byId("model").textContent = name;
    byId("context").textContent = `${defaults.n_ctx.toLocaleString("en")} tokens of context`;
    document.title = `${name} · forerun`;
    allowImages(modalities?.vision);
    showDefaults(defaults.params);
  } catch ({ status, message }) {
    byId("model").textContent = { 401: "No API key", 503: "Loading the model…" }[status] ?? message;
    if (status !== 401) retry = setTimeout(connect, status === 503 ? 500 : 3000);
  }
}

submitOnEnter(prompt);
byId("composer").onsubmit = (event) => {
  event.preventDefault();
  const content = prompt.value;
  if (!(content.trim() || hasImages()) || running.has(current)) return;
  prompt.value = "";
  answer(current, [...current.messages, { role: "user", content, images: takeImages() }]);
};
byId("stop").onclick = () => stop(current);
byId("new-chat").onclick = () => open(newChat());

addEventListener("keydown", ({ key, isComposing }) => {
  if (key === "Escape" && !isComposing && !document.querySelector("dialog[open], :popover-open")) stop(current);
});
addEventListener("beforeunload", () => running.forEach((_, chat) => save(chat)));
addEventListener("pagehide", () => running.forEach((_, chat) => save(chat))); // phones send no beforeunload
addEventListener("hashchange", showAddressed);
watchChats(
  (chat) => running.has(chat),
  (id) => (id === current.id ? show(findChat(id) ?? newChat()) : showControls()),
);

function showAddressed() {
  show(findChat(location.hash.slice(1)) ?? newChat());
}

showAddressed();
connect();
