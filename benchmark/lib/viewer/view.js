"use strict";
// All text from the run goes through `textContent` or `append`, so the browser never reads it as HTML.
const $ = (id) => document.getElementById(id);
const run = JSON.parse($("data").textContent);
const PAGE = 20;
const FIRST_CURVES = run.offline
  ? ["eval/loss", "loss", "eval/reward/mean", "eval/ranking_accuracy", "probability", "entropy"]
  : ["reward/mean", "eval/reward/mean", "length/mean", "entropy"];
const training = run.groups.filter((group) => !group.held_out);
const heldOut = run.groups.filter((group) => group.held_out);
const stepsOf = (groups) => [...new Set(groups.map((group) => group.step))].sort((a, b) => a - b);
const curves = FIRST_CURVES.filter((name) => name in run.curves);
let steps = [];
let limit = PAGE;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children.filter((child) => child !== null));
  return made;
}

const number = (value) => String(Number(value.toPrecision(3)));
const signed = (value) => (value > 0 ? "+" : "") + value.toFixed(2);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
// Control characters and direction overrides would be invisible, or would reorder the text.
const visible = (text) =>
  text.replace(/[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g,
    (character) => "\\u" + character.charCodeAt(0).toString(16).padStart(4, "0"));

// --- Curves -----------------------------------------------------------------------------------------------------------

function shape(tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return made;
}

const nearest = (items, target, key = (item) => item) =>
  items.reduce((best, item) => (Math.abs(key(item) - target) < Math.abs(key(best) - target) ? item : best));

function curve(name, step) {
  const points = run.curves[name];
  const values = points.map(([, value]) => value);
  const [low, high, last] = [Math.min(...values), Math.max(...values), Math.max(points.at(-1)[0], 1)];
  const x = (at) => 44 + (210 * at) / last;
  const y = (value) => (high > low ? 78 - (70 * (value - low)) / (high - low) : 43);
  const svg = shape("svg", { viewBox: "0 0 260 96", role: "img", "aria-label": name });
  svg.append(
    shape("polyline", { points: points.map(([at, value]) => `${x(at)},${y(value)}`).join(" ") }),
    ...(points.length > 12 ? [] : points.map(([at, value]) => shape("circle", { cx: x(at), cy: y(value), r: 2 }))),
    ...[high, low].map((value) => shape("text", { x: 40, y: y(value) + 3, "text-anchor": "end" }, number(value))),
    shape("text", { x: 44, y: 93 }, "0"),
    shape("text", { x: 254, y: 93, "text-anchor": "end" }, `step ${last}`),
  );
  if (step !== undefined) svg.append(shape("line", { x1: x(step), x2: x(step), y1: 4, y2: 82 }));
  svg.addEventListener("click", (event) => {
    if (!steps.length) return;
    const box = svg.getBoundingClientRect();
    const clicked = ((((event.clientX - box.left) * 260) / box.width - 44) * last) / 210;
    $("slider").value = steps.indexOf(nearest(steps, clicked));
    $("all-steps").checked = false;
    refresh();
  });
  const [at, value] = nearest(points, step ?? last, (point) => point[0]);
  const caption = element("figcaption", "", element("b", "", name), `${number(value)} at ${at}`);
  return element("figure", "", caption, svg);
}

// --- Groups -----------------------------------------------------------------------------------------------------------

function turn(message, named) {
  const text = (className, content) => element("div", `text ${className}`, visible(content));
  const calls = message.calls ?? [];
  return element(
    "div",
    message.role === "assistant" ? "policy" : "outside",
    named ? element("div", "role", visible(message.role)) : null,
    message.thought ? text("thought", message.thought) : null,
    message.text || !calls.length ? text("", message.text) : null,
    ...calls.map((call) => text("call", `call: ${call}`)),
  );
}

const turns = (messages) => messages.map((message) => turn(message, messages.length > 1));

function episode(each) {
  const advantage = each.advantage ?? null;
  const parts = Object.entries(each.parts ?? {});
  const repeatsTheReward = parts.length === 1 && parts[0][1] === each.reward;
  const part = ([name, score]) => element("span", "part", `${name} ${score === null ? "none" : number(score)}`);
  const unscored = run.offline ? element("span", "", "demonstration") : element("span", "flag", "unscored");
  const facts = element(
    "div",
    "facts",
    each.reward === null ? unscored : element("span", "reward", `reward ${number(each.reward)}`),
    advantage === null ? null : element("span", "advantage", `advantage ${signed(advantage)}`),
    ...(repeatsTheReward ? [element("span", "part", parts[0][0])] : parts.map(part)),
    element("span", "", counted(each.length, "token")),
    each.finished ? null : element("span", "flag", "truncated"),
  );
  const direction = { 1: "up", "-1": "down" }[Math.sign(advantage)] ?? "";
  return element("div", `episode ${direction}`, facts, element("div", "turns", ...turns(each.turns)));
}

function worstToBest(group) {
  const reward = (each) => each.reward ?? -Number.MAX_VALUE;
  const order = (a, b) => reward(a) - reward(b) || (a.advantage ?? 0) - (b.advantage ?? 0);
  return [...group.episodes].sort(order).map(episode);
}

function isConstant(group) {
  return new Set(group.episodes.map((each) => each.reward).filter((reward) => reward !== null)).size < 2;
}

function prompt(group, label) {
  const gold = group.gold ? element("span", "gold", `gold: ${visible(group.gold)}`) : null;
  const constant = !run.offline && group.episodes.length > 1 && isConstant(group) ? element("span", "flag", "constant reward") : null;
  return element("div", "prompt", element("div", "facts", element("span", "", label), gold, constant), ...turns(group.asked));
}

function trainingCard([group]) {
  return element("article", "", prompt(group, `Step ${group.step}`), ...worstToBest(group));
}

function heldOutCard(pair) {
  const when = (group) => (group.step ? `After step ${group.step}` : "Before training");
  const title = (group) => element("h2", "", when(group) + (run.offline ? ": the data's completion that ranks first" : ""));
  const sides = pair.map((group) => element("div", "side", title(group), ...worstToBest(group)));
  return element("article", "", prompt(pair.at(-1), visible(pair[0].held_out)), element("div", "pair", ...sides));
}

// Each group of an evaluation, after the group of the first evaluation that has the same prompt.
function pairs(step) {
  const key = (group) => JSON.stringify([group.held_out, group.asked]);
  const before = new Map();
  const first = stepsOf(heldOut)[0];
  for (const group of heldOut.filter((group) => group.step === first && first !== step)) {
    before.set(key(group), [...(before.get(key(group)) ?? []), group]);
  }
  const after = heldOut.filter((group) => group.step === step);
  return after.map((group) => [before.get(key(group))?.shift(), group].filter(Boolean));
}

function matches(group) {
  if ($("truncated").checked && group.episodes.every((each) => each.finished)) return false;
  if ($("unscored").checked && group.episodes.every((each) => each.reward !== null)) return false;
  if ($("constant").checked && !isConstant(group)) return false;
  const query = $("search").value.toLowerCase();
  if (!query) return true;
  const messages = [...group.asked, ...group.episodes.flatMap((each) => each.turns)];
  const texts = [group.gold, ...messages.flatMap((message) => [message.text, message.thought, ...(message.calls ?? [])])];
  return texts.some((text) => text?.toLowerCase().includes(query));
}

// --- The page ---------------------------------------------------------------------------------------------------------

function render() {
  const step = steps[$("slider").value];
  const isTraining = $("training").checked;
  const everyStep = isTraining && $("all-steps").checked;
  const all = isTraining ? training.filter((group) => everyStep || group.step === step).map((group) => [group]) : pairs(step);
  const found = all.filter((groups) => groups.some(matches));
  const total = all[0]?.at(-1).of;
  const sample = !everyStep && total > all.length ? ` They are a sample of the step's ${total}.` : "";
  const where = everyStep ? "in all steps" : `at step ${step}`;
  $("count").textContent = steps.length
    ? `${found.length.toLocaleString("en")} of ${counted(all.length, "group")} ${where}.${sample}`
    : "The run stored none of these completions.";
  $("step").textContent = step ?? "";
  $("slider").disabled = everyStep;
  $("groups").replaceChildren(...found.slice(0, limit).map(isTraining ? trainingCard : heldOutCard));
  $("more").hidden = found.length <= limit;
  $("curves").replaceChildren(...curves.map((name) => curve(name, everyStep ? undefined : step)));
}

function refresh() {
  limit = PAGE;
  render();
}

function openTab() {
  steps = stepsOf($("training").checked ? training : heldOut);
  $("slider").max = Math.max(steps.length - 1, 0);
  $("slider").value = $("slider").max;
  $("all-control").hidden = !$("training").checked;
  refresh();
}

function coverage() {
  const shown = run.groups.reduce((sum, group) => sum + group.episodes.length, 0);
  const sizes = new Map();
  const key = (group) => `${group.step} ${Boolean(group.held_out)}`;
  for (const group of run.groups) sizes.set(key(group), (sizes.get(key(group)) ?? 0) + 1);
  if (run.every > 1) {
    return `This page shows a sample: ${counted(shown, "completion")} of the ${run.stored.toLocaleString("en")} that the run stored.`;
  }
  if (!shown) return "The run stored no completions.";
  if (run.offline) return `This page shows ${counted(shown, "completion")} of the data.`;
  if (run.groups.some((group) => group.of > sizes.get(key(group)))) {
    return `The run stored a sample of ${counted(shown, "completion")}. With --save-rollouts, a run stores them all.`;
  }
  return `This page shows all ${counted(shown, "completion")} that the run stored.`;
}

document.title = $("name").textContent = visible(`${run.name} (${run.script}.py)`);
const offline = "This run is offline: the model wrote none of these completions, and the rewards are the data's. ";
$("coverage").textContent = (run.offline ? offline : "") + coverage();
$("config").textContent = visible(run.config);
$("add-curve").append(...["", ...Object.keys(run.curves).sort()].map((name) => new Option(name, name)));
$("add-curve").addEventListener("change", (event) => {
  if (event.target.value && !curves.includes(event.target.value)) curves.push(event.target.value);
  render();
});
for (const id of ["training", "held-out"]) $(id).addEventListener("change", openTab);
for (const id of ["slider", "all-steps"]) $(id).addEventListener("input", refresh);
for (const id of ["search", "truncated", "unscored", "constant"]) {
  $(id).addEventListener("input", () => {
    $("all-steps").checked ||= Boolean($(id).checked || (id === "search" && $(id).value)); // a filter looks everywhere
    refresh();
  });
}
$("more").addEventListener("click", () => {
  limit += PAGE;
  render();
});
$("held-out").checked = !training.length && heldOut.length > 0;
openTab();
