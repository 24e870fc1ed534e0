// The list of saved conversations.

import { confirmed } from "./confirm.js";
import { deleteConversation, listConversations } from "./conversations.js";
import { byId, html, update } from "./dom.js";
import { clip, count, moment } from "./format.js";
import { directionOf } from "./tree.js";

const titleOf = ({ turns }) => turns[0].question.trim().split("\n")[0].slice(0, 200) || "A picture";

const deleteButton = (action, label) => html("button", { type: "button", class: "plain", "data-action": action, "aria-label": label }, "Delete");

function row(conversation, currentId) {
  const title = titleOf(conversation);
  const current = conversation.id === currentId && "true";
  return html(
    "li",
    { "data-key": conversation.id },
    html("button", { type: "button", class: "plain clipped", dir: directionOf(title), "data-action": "open", "aria-current": current }, title),
    html("span", { class: "quiet" }, moment(new Date(conversation.updated))),
    deleteButton("delete", `Delete ${title}`),
  );
}

export function showHistory(currentId) {
  if (byId("history").hidden) return;
  const { readable, unreadable } = listConversations();
  const damaged = `${count(unreadable.length, "chat")} can't be read: damaged, or saved by a later release.`;
  update(
    byId("history"),
    readable.map((conversation) => row(conversation, currentId)),
    !readable.length && html("li", {}, html("p", { class: "quiet" }, "Chats are saved here, in this browser only.")),
    unreadable.length > 0 && html("li", {}, html("p", { class: "quiet" }, damaged), deleteButton("delete-unreadable", "Delete the unreadable chats")),
  );
}

/** `onOpen` gets an id, and `onDeleted` a list of them. */
export function startHistory({ onOpen, onDeleted }) {
  async function deleteIfConfirmed(title, ids) {
    if (!(await confirmed({ title, text: "This browser has the only copy.", action: "Delete" }))) return;
    ids.forEach(deleteConversation);
    onDeleted(ids);
  }

  byId("history").addEventListener("click", ({ target }) => {
    const { action } = target.dataset;
    const item = target.closest("li");
    if (action === "open") onOpen(item.dataset.key);
    if (action === "delete") deleteIfConfirmed(`Delete “${clip(item.firstChild.textContent, 60)}”?`, [item.dataset.key]);
    if (action === "delete-unreadable") deleteIfConfirmed("Delete the chats that can't be read?", listConversations().unreadable);
  });
}
