const PROBLEMS_AT_ONCE = 100;
const form = byId("filters");
const problems = new Map();
for (const group of run.groups) {
  if (!problems.has(group.task)) problems.set(group.task, []);
  problems.get(group.task).push(group);
}
const latestFirst = [...problems.keys()].sort((a, b) => b - a);
let chosen = null;
let drawings = 0;

function currentFilter() {
  const wanted = Object.fromEntries(new FormData(form));
  const within = (value, least, most) => (
    (least === "" || (value !== null && value >= Number(least))) && (most === "" || (value !== null && value <= Number(most)))
  );
  return ({ role, step, reward }) => (
    (!wanted.role || role === wanted.role)
    && within(step, wanted.firstStep, wanted.lastStep)
    && within(reward, wanted.leastReward, wanted.mostReward)
  );
}

async function drawProblem(task) {
  const mine = ++drawings;
  chosen = task;
  for (const button of byId("problems").children) {
    if (button.value === String(task)) button.setAttribute("aria-current", "true");
    else button.removeAttribute("aria-current");
  }
  // In the address, so that a reload or a link shows the same.
  const state = [...new FormData(form), ["problem", task ?? ""]].filter(([, value]) => value !== "");
  history.replaceState(null, "", `#${new URLSearchParams(state)}`);
  const groups = await Promise.all((problems.get(task) ?? []).map(unpacked));
  if (mine !== drawings) return;
  byId("tree").replaceChildren(...groups.length ? [
    element("h3", {}, `Problem ${task}`), element("pre", {}, groups[0].question), branch(forest(groups), currentFilter()),
  ] : [element("p", { class: "soft" }, "No problem matches.")]);
}

function listProblems(most = PROBLEMS_AT_ONCE) {
  const matches = currentFilter();
  const found = latestFirst.filter((task) => problems.get(task).some(
    ({ role, step, rewards }) => rewards.some((reward) => matches({ role, step, reward })),
  ));
  const buttons = found.slice(0, most).map((task) => {
    const groups = problems.get(task);
    const [first, last] = [groups[0].step, groups.at(-1).step];
    const about = `#${task}, ${first === last ? `step ${first}` : `steps ${first}-${last}`}, groups: ${groups.length}`;
    const button = element("button", { value: task }, element("span", {}, groups[0].question), element("span", { class: "soft" }, about));
    button.addEventListener("click", () => drawProblem(task));
    return button;
  });
  if (found.length > most) {
    buttons.push(element("button", {}, "Show more"));
    buttons.at(-1).addEventListener("click", () => listProblems(2 * most));
  }
  byId("problems").replaceChildren(...buttons);
  const sampled = run.groups.length < run.loggedGroups
    ? `. This page holds ${shown(run.groups.length)} of the run's ${shown(run.loggedGroups)} groups; --report_megabytes sets how many`
    : "";
  byId("count").textContent = `${shown(found.length)} of ${shown(problems.size)} problems${sampled}`;
  // The very latest may have only its first stage, so a larger tree near it comes first.
  const fullest = found.slice(0, PROBLEMS_AT_ONCE).sort((a, b) => problems.get(b).length - problems.get(a).length)[0];
  drawProblem(found.includes(chosen) ? chosen : fullest);
}

form.elements.role.append(...roles.map((role) => element("option", { value: role }, role)));
for (const [name, value] of new URLSearchParams(location.hash.slice(1))) {
  if (name === "problem") chosen = Number(value);
  else if (form.elements.namedItem(name)) form.elements.namedItem(name).value = value;
}
form.addEventListener("input", () => listProblems());
form.addEventListener("submit", (event) => event.preventDefault());
listProblems();
