// An id is task/request/sample, and a task numbers its requests as it makes them.
function inOrderOfAsking(a, b) {
  const [first, second] = [a, b].map((node) => node.id.split("/").slice(1).map(Number));
  return first[0] - second[0] || first[1] - second[1];
}

// Returns a problem's turns by id. Each hangs from the turn that its prompt was made from. A
// conversation has a heading, which holds its reward, and its turns hang from that in order.
function nodesOf(groups) {
  const nodes = new Map();
  for (const { role, step, label, prompts, replies, left_out: leftOut = [] } of groups) {
    for (const reply of replies) {
      const copies = (nodes.get(reply.id)?.copies ?? 0) + 1;  // a group may draw a sample twice
      // The turns of a chat hang side by side from its first, so that a long one stays narrow.
      const first = nodes.get(reply.follows)?.first ?? reply.follows;
      const parent = reply.parent ?? reply.earlier[0]?.parent ?? first;
      nodes.set(reply.id, { ...reply, role, step, label, parent, first, copies, prompt: prompts[reply.prompt] });
    }
    for (const turn of leftOut) {
      if (!nodes.has(turn.id)) nodes.set(turn.id, { ...turn, role, step, leftOut: true, earlier: [] });
    }
  }
  for (const last of [...nodes.values()]) {
    last.judged = nodes.get(last.parent);
    const own = last.earlier.filter((turn) => !nodes.has(turn.id));
    if (!own.length) continue;
    const heading = { ...last, id: `${last.id}/all`, turns: own.length + 1, text: "", thinking: "", prompt: "" };
    nodes.set(heading.id, heading);
    [...own, last].forEach((turn, index) => {
      nodes.set(turn.id, { ...turn, heading, parent: heading.id, ordinal: index + 1 });
    });
    // Its parent may hang from one of its own earlier turns, as a review of its draft would.
    let above = nodes.get(heading.parent);
    for (let left = nodes.size; left && above && above !== heading; left--) above = nodes.get(above.parent);
    if (above === heading) heading.parent = last.earlier[0].parent;
  }
  return nodes;
}

function forest(nodes) {
  const roots = [];
  for (const node of nodes.values()) node.children = [];
  for (const node of [...nodes.values()].sort(inOrderOfAsking)) (nodes.get(node.parent)?.children ?? roots).push(node);
  return roots;
}

// Returns a judge's mistake: a "false alarm" on a right solution, a "missed error" on a wrong one, or undefined.
function mistakeOf(node) {
  const truth = node.label ?? (run.judges.includes(node.role) ? node.judged?.correct : undefined);
  const isFalse = (node.correct ?? node.reward > 0) === false && node.reward !== null;
  if (!isFalse || node.truncated || node.unparsed || node.leftOut || typeof truth !== "boolean") return undefined;
  return truth ? "false alarm" : "missed error";
}

function facts(node) {
  const soft = (text) => element("span", { class: "soft" }, text);
  const cut = node.truncated ? ", truncated" : node.unparsed && !node.heading ? ", unparsed" : "";
  const length = node.turns ? `${node.turns} turns${cut}` : `${node.tokens} tokens${cut}`;
  if (node.heading) return [soft(`turn ${node.ordinal}, ${length}`)];
  const share = "turn_reward" in node ? `${shown(node.turn_reward ?? "none")} of ` : "";
  const reward = element("span", { class: "reward" }, `reward ${share}${shown(node.reward ?? "none")}`);
  if (node.leftOut) return [reward, element("span", { class: "mark" }, "not drawn for training"), soft(length)];
  const [first, last] = node.versions;
  const tone = node.advantage > 0 ? "good" : node.advantage < 0 ? "bad" : "soft";
  const weights = `weights ${first === last ? first : `${first}-${last}`}`;
  const mistake = mistakeOf(node);
  return [
    reward,
    element("span", { class: tone }, `advantage ${node.advantage > 0 ? "+" : ""}${node.advantage.toFixed(2)}`),
    mistake && element("span", { class: "mark" }, mistake),
    soft(`step ${node.step}, ${weights}, ${length}${node.copies > 1 ? `, drawn ${node.copies} times` : ""}`),
  ];
}

function branch(nodes) {
  return nodes.length ? element("ul", { class: "branch" }, nodes.map((node) => {
    const line = [roleName(node.role), facts(node)].flat();
    const parts = [["Prompt", node.prompt], ["Thinking", node.thinking], ["Reply", node.text]];
    const row = node.turns ? element("div", { class: "turn" }, element("div", { class: "line" }, line)) : element(
      "details", { class: "turn" },
      element("summary", { class: "line" }, line, element("span", { class: "preview" })),
      element("dl", {}, parts.filter(([, text]) => text).flatMap(
        ([title, text]) => [element("dt", {}, title), element("dd", {}, element("pre", {}, text))],
      )),
    );
    row.dataset.id = node.id;
    return element("li", {}, row, branch(node.children));
  })) : "";
}
