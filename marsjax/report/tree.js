async function unpacked(group) {
  const bytes = Uint8Array.from(atob(group.data), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return { ...(await new Response(stream).json()), step: group.step };
}

// A reply hangs from the turn that its prompt was made from. A conversation's earlier turns, such
// as System 2's searches, hang from its last turn, which holds the reward.
function forest(groups) {
  const nodes = new Map();
  for (const { role, step, prompts, replies } of groups) {
    for (const reply of replies) {
      const copies = (nodes.get(reply.id)?.copies ?? 0) + 1;  // a group may draw a sample twice
      const parent = reply.parent ?? reply.earlier[0]?.parent;
      nodes.set(reply.id, { ...reply, role, step, parent, copies, prompt: prompts[reply.prompt], children: [] });
    }
  }
  for (const last of [...nodes.values()]) {
    last.earlier.forEach((turn, index) => {
      if (nodes.has(turn.id)) return;
      nodes.set(turn.id, { ...turn, last, parent: last.id, ordinal: index + 1, children: [] });
    });
    // Its parent may hang from one of its own earlier turns, as a review of its draft would.
    let above = nodes.get(last.parent);
    for (let left = nodes.size; left && above && above !== last; left--) above = nodes.get(above.parent);
    if (above === last) last.parent = last.earlier[0].parent;
  }
  const roots = [];
  for (const node of nodes.values()) (nodes.get(node.parent)?.children ?? roots).push(node);
  return roots;
}

function facts(node) {
  const cut = node.truncated ? ", truncated" : node.unparsed ? ", unparsed" : "";
  const length = `${node.tokens} tokens${cut}`;
  if (node.last) return [element("span", { class: "soft" }, `turn ${node.ordinal}, ${length}`)];
  const [first, last] = node.versions;
  const tone = node.advantage > 0 ? "good" : node.advantage < 0 ? "bad" : "soft";
  const weights = `weights ${first === last ? first : `${first}-${last}`}`;
  return [
    element("span", { class: "reward" }, `reward ${shown(node.reward ?? "none")}`),
    element("span", { class: tone }, `advantage ${node.advantage > 0 ? "+" : ""}${node.advantage.toFixed(2)}`),
    element("span", { class: "soft" }, `step ${node.step}, ${weights}, ${length}${node.copies > 1 ? `, drawn ${node.copies} times` : ""}`),
  ];
}

function branch(nodes, matches) {
  return nodes.length ? element("ul", { class: "branch" }, nodes.map((node) => {
    const parts = [["Prompt", node.prompt], ["Thinking", node.thinking], ["Reply", node.text]];
    const turn = element(
      "details", { class: matches(node.last ?? node) ? "turn" : "turn unmatched" },
      element(
        "summary", {},
        element("span", { class: "role", style: `color: ${colourOf(node.role)}` }, node.role),
        facts(node),
        element("span", { class: "preview" }, node.text.slice(0, 200)),
      ),
      element("dl", {}, parts.filter(([, text]) => text).flatMap(
        ([title, text]) => [element("dt", {}, title), element("dd", {}, element("pre", {}, text))],
      )),
    );
    return element("li", {}, turn, branch(node.children, matches));
  })) : "";
}
