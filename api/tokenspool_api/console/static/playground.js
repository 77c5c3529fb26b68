// A chat whose answers are jobs. The tab keeps only the job's id, so a reload picks the answer up where it is.

import { call } from "./api.js";
import { byId, el } from "./dom.js";
import { count, duration, joined } from "./format.js";

const chat = byId("chat");
// Each turn is {role, content}. An answer also has `note`, and `job` until it has ended.
let turns = JSON.parse(sessionStorage.getItem("turns") ?? "[]");
let source = null;

const save = () => sessionStorage.setItem("turns", JSON.stringify(turns));
const pending = () => turns.find((turn) => turn.job);

function draw() {
  const bubble = (turn) =>
    el(`.turn.${turn.role}${turn.job ? ".live" : ""}`, el(".text", turn.content), turn.note && el(".note", turn.note));
  const hint = el(".hint", el("strong", "Every answer is a durable job."), "Reload this page or kill its worker in mid-sentence, and it goes on from the next token.");
  chat.replaceChildren(...(turns.length ? turns.map(bubble) : [hint]));
  chat.scrollTop = chat.scrollHeight;
  byId("stop").hidden = !pending();
  byId("send").disabled = Boolean(pending());
}

function append(turn, text) {
  const following = chat.scrollHeight - chat.scrollTop - chat.clientHeight < 40;
  turn.content += text;
  chat.querySelector(".live .text").append(text);
  if (following) chat.scrollTop = chat.scrollHeight;
}

function end(turn, note) {
  source?.close();
  Object.assign(turn, { job: null, note });
  save();
  draw();
}

const place = ({ attempt, worker }) => (attempt > 1 ? `continued on ${worker}` : worker && `on ${worker}`);

function summary(job) {
  const { first_token_s: first, tokens_per_s: rate } = job.timings;
  return joined(
    job.error?.message ?? (job.status !== "completed" && job.status),
    `${count(job.usage.completion_tokens)} tokens`,
    rate && `${count(rate)} tokens/s`,
    first && `first in ${duration(first)}`,
    place(job),
  );
}

async function follow(turn) {
  let job;
  try {
    job = await call(`v1/jobs/${turn.job}`);
  } catch (error) {
    if (turn !== pending()) return;
    return error.status === 404 ? end(turn, error.message) : setTimeout(follow, 1000, turn);
  }
  if (turn !== pending()) return;
  Object.assign(turn, { content: job.text, note: place(job) });
  if (job.finished_at) return end(turn, summary(job));
  draw();
  source = new EventSource(`.${job.stream_url}&after=${job.last_event_id}`);
  const on = (type, handle) => source.addEventListener(type, (event) => handle(JSON.parse(event.data)));
  const say = (note) => {
    turn.note = note;
    draw();
  };
  on("queued", ({ position }) => say(`queued, number ${position}`));
  on("started", (started) => say(place(started)));
  on("token", ({ text }) => append(turn, text));
  on("done", (done) => end(Object.assign(turn, { content: done.text }), summary(done)));
  // The browser reconnects by itself, unless a proxy answered with an error or the server ended the stream with one.
  source.addEventListener("error", ({ data, target }) => {
    if (!data && target.readyState !== EventSource.CLOSED) return;
    target.close();
    setTimeout(follow, 1000, turn);
  });
}

async function send(event) {
  event.preventDefault();
  if (byId("send").disabled) return;
  byId("send").disabled = true;
  const question = { role: "user", content: byId("prompt").value };
  // An unanswered question is left out: it may be what was refused, and many templates need roles to alternate.
  const history = turns.filter((turn, index) => (turn.role === "user" ? turns[index + 1] : turn).content);
  const answer = { role: "assistant", content: "" };
  try {
    const job = await call("v1/jobs", "POST", {
      model: byId("model").value || null,
      messages: [...history, question].map(({ role, content }) => ({ role, content })),
      temperature: byId("temperature").valueAsNumber,
      max_tokens: byId("max-tokens").valueAsNumber,
    });
    answer.job = job.id;
    byId("prompt").value = "";
  } catch (error) {
    answer.note = error.message;
  }
  turns.push(question, answer);
  save();
  draw();
  if (answer.job) follow(answer);
}

function stop() {
  if (pending()) call(`v1/jobs/${pending().job}/cancel`, "POST").catch(console.warn);
}

export function offerModels(models) {
  const select = byId("model");
  const names = models.filter((model) => (model.kind ?? "generate") === "generate").map((model) => model.id);
  if (names.join() === [...select.options].map((option) => option.value).join()) return;
  select.replaceChildren(...names.map((name) => new Option(name, name, false, name === sessionStorage.getItem("model"))));
}

export function startPlayground() {
  byId("ask").addEventListener("submit", send);
  byId("stop").addEventListener("click", stop);
  byId("model").addEventListener("change", (event) => sessionStorage.setItem("model", event.target.value));
  byId("prompt").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("ask").requestSubmit();
  });
  byId("clear").addEventListener("click", () => {
    stop();
    source?.close();
    turns = [];
    save();
    draw();
  });
  draw();
  if (pending()) follow(pending());
}
