// Calls to the API, with the key if there is one. Paths are relative, so the console works under a proxy's prefix.

import { byId } from "./dom.js";

const dialog = byId("key-dialog");
let asked = false;

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export async function call(path, method = "GET", body = undefined) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  let response;
  try {
    response = await fetch(path, { method, headers, body: body && JSON.stringify(body) });
  } catch {
    throw new ApiError("The API does not answer.", 0);
  }
  const reply = await response.json().catch(() => null);
  if (response.ok) return reply;
  if (response.status === 401 && !asked) askForKey();
  throw new ApiError(reply?.error?.message ?? `The API answered ${response.status}.`, response.status);
}

export function notify(message) {
  Object.assign(byId("notice"), { textContent: message ?? "", hidden: !message });
}

function askForKey() {
  asked = true;
  dialog.returnValue = "";
  dialog.showModal();
}

byId("change-key").addEventListener("click", askForKey);
dialog.addEventListener("close", () => {
  if (dialog.returnValue !== "save") return;
  sessionStorage.setItem("key", byId("key").value.trim());
  location.reload();
});
