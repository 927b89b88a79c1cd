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
const FILTERS = ["truncated", "unscored", "constant"];
let curves = [];
let steps = []; // of the open tab
let chosenStep = Infinity; // a tab that lacks this step shows its nearest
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
  const left = 8 + 6.5 * Math.max(number(low).length, number(high).length, 5); // room for the labels
  const x = (at) => left + ((254 - left) * at) / last;
  const y = (value) => (high > low ? 78 - (70 * (value - low)) / (high - low) : 43);
  const svg = shape("svg", { viewBox: "0 0 260 96", role: "img", "aria-label": name });
  svg.append(
    shape("polyline", { points: points.map(([at, value]) => `${x(at)},${y(value)}`).join(" ") }),
    ...(points.length > 12 ? [] : points.map(([at, value]) => shape("circle", { cx: x(at), cy: y(value), r: 2 }))),
    ...[high, low].map((value) => shape("text", { x: left - 4, y: y(value) + 3, "text-anchor": "end" }, number(value))),
    shape("text", { x: left, y: 93 }, "0"),
    shape("text", { x: 254, y: 93, "text-anchor": "end" }, `step ${last}`),
  );
  if (step !== undefined) svg.append(shape("line", { x1: x(step), x2: x(step), y1: 4, y2: 82 }));
  svg.addEventListener("click", (event) => {
    if (!steps.length) return;
    const box = svg.getBoundingClientRect();
    const clicked = ((((event.clientX - box.left) * 260) / box.width - left) * last) / (254 - left);
    goTo(nearest(steps, clicked));
  });
  const remove = element("button", "", "×");
  remove.ariaLabel = `Remove ${name}`;
  remove.addEventListener("click", () => {
    curves = curves.filter((other) => other !== name);
    render();
  });
  const [at, value] = nearest(points, step ?? last, (point) => point[0]);
  const caption = element("figcaption", "", element("b", "", name), `${number(value)} at ${at}`, remove);
  return element("figure", "", caption, svg);
}

// --- Groups -----------------------------------------------------------------------------------------------------------

// A call is stored as JSON, which writes "ü" as \u00fc.
const unescaped = (call) =>
  call.replace(/\\(?:\\|u([0-9a-f]{4}))/g, (whole, code) => (code ? String.fromCharCode(parseInt(code, 16)) : whole));
const callsOf = (message) => (message.calls ?? []).map(unescaped);

// The search as a pattern, in which no character is special.
const query = () => new RegExp(`(${$("search").value.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");

function marked(text) {
  const pieces = $("search").value ? text.split(query()) : [text]; // every second piece is a hit
  return pieces.map((piece, i) => (i % 2 ? element("mark", "", visible(piece)) : visible(piece)));
}

function turn(message, named) {
  const text = (className, content) => element("div", `text ${className}`, ...marked(content));
  const calls = callsOf(message);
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

const rewardsOf = (group) => group.episodes.map((each) => each.reward).filter((reward) => reward !== null);
const isConstant = (group) => rewardsOf(group).length > 1 && new Set(rewardsOf(group)).size === 1;

function flag(group) {
  if (run.offline || group.episodes.length < 2) return null;
  if (!rewardsOf(group).length) return element("span", "flag", "unscored");
  return isConstant(group) ? element("span", "flag", "constant reward") : null;
}

function prompt(group, label) {
  const gold = group.gold ? element("span", "gold", "gold: ", ...marked(group.gold)) : null;
  return element("div", "prompt", element("div", "facts", element("span", "", label), gold, flag(group)), ...turns(group.asked));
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

function passesFilters(group) {
  if ($("truncated").checked && group.episodes.every((each) => each.finished)) return false;
  if ($("unscored").checked && group.episodes.every((each) => each.reward !== null)) return false;
  return !$("constant").checked || isConstant(group);
}

function hasHit(group) {
  if (!$("search").value) return true;
  const messages = [...group.asked, ...group.episodes.flatMap((each) => each.turns)];
  const texts = [group.gold, ...messages.flatMap((message) => [message.text, message.thought, ...callsOf(message)])];
  const pattern = query();
  return texts.some((text) => text && pattern.test(text));
}

// --- The page ---------------------------------------------------------------------------------------------------------

// The URL's hash holds the view, so that a reload, the back button and a link all show the same.
function saveView() {
  const view = new URLSearchParams({ tab: $("training").checked ? "training" : "held-out" });
  if (chosenStep !== Infinity) view.set("step", chosenStep);
  if ($("search").value) view.set("search", $("search").value);
  for (const id of ["all-steps", ...FILTERS]) if ($(id).checked) view.append("ticked", id);
  for (const name of curves) view.append("curve", name);
  history.replaceState(null, "", `#${view}`);
}

function loadView() {
  const view = new URLSearchParams(location.hash.slice(1));
  const tab = view.get("tab") ?? (training.length || !heldOut.length ? "training" : "held-out");
  $(tab === "held-out" ? tab : "training").checked = true;
  chosenStep = Number(view.get("step") ?? Infinity);
  $("search").value = view.get("search") ?? "";
  for (const id of ["all-steps", ...FILTERS]) $(id).checked = view.getAll("ticked").includes(id);
  curves = (view.has("tab") ? view.getAll("curve") : FIRST_CURVES).filter((name) => Object.hasOwn(run.curves, name));
  refresh();
}

function render() {
  const isTraining = $("training").checked;
  steps = stepsOf(isTraining ? training : heldOut);
  const step = steps.length ? nearest(steps, Math.min(chosenStep, steps.at(-1))) : undefined;
  const everyStep = isTraining && $("all-steps").checked;
  const all = isTraining ? training.filter((group) => everyStep || group.step === step).map((group) => [group]) : pairs(step);
  const found = all.filter((groups) => passesFilters(groups.at(-1)) && groups.some(hasHit));
  const total = all[0]?.at(-1).of;
  const sample = !everyStep && total > all.length ? ` They are a sample of the step's ${total}.` : "";
  const where = everyStep ? "in all steps" : `at step ${step}`;
  $("count").textContent = steps.length
    ? `${found.length.toLocaleString("en")} of ${counted(all.length, "group")} ${where}.${sample}`
    : "The run stored none of these completions.";
  $("step").textContent = step ?? "";
  $("slider").max = Math.max(steps.length - 1, 0);
  $("slider").value = steps.indexOf(step);
  $("all-control").hidden = !isTraining;
  $("groups").replaceChildren(...found.slice(0, limit).map(isTraining ? trainingCard : heldOutCard));
  for (const hit of document.querySelectorAll(".prompt .text > mark:first-of-type")) hit.parentNode.scrollTop = hit.offsetTop;
  $("more").hidden = found.length <= limit;
  $("curves").replaceChildren(...curves.map((name) => curve(name, everyStep ? undefined : step)));
  saveView();
}

function refresh() {
  limit = PAGE;
  render();
}

function goTo(step) {
  chosenStep = step;
  $("all-steps").checked = false;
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
$("curve").append(...Object.keys(run.curves).sort().map((name) => new Option(name, name)));
$("add-curve").addEventListener("click", () => {
  if ($("curve").value && !curves.includes($("curve").value)) curves.push($("curve").value);
  render();
});
for (const id of ["training", "held-out", "all-steps"]) $(id).addEventListener("input", refresh);
$("slider").addEventListener("input", () => goTo(steps[$("slider").value]));
for (const id of ["search", ...FILTERS]) {
  $(id).addEventListener("input", () => {
    // A filter looks in all steps, until it is cleared or the slider is moved.
    $("all-steps").checked = Boolean($("search").value) || FILTERS.some((filter) => $(filter).checked);
    refresh();
  });
}
$("search").addEventListener("keydown", (event) => {
  if (event.key === "Enter") document.querySelector("mark")?.scrollIntoView({ block: "center" });
});
$("more").addEventListener("click", () => {
  limit += PAGE;
  render();
});
addEventListener("hashchange", loadView);
loadView();
