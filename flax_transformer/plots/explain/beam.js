// The search as a tree: a row for each step, with the hypotheses that it kept.
const { steps, beam, limit, length_penalty: penalty } = facts.search;
const { winner } = facts.ids;
const beginsWith = (ids, start) => start.every((id, i) => ids[i] === id);
const isWinner = ({ ids }) => beginsWith(winner, ids);
const endings = steps.flatMap((step) => step.ended).sort((a, b) => b.score - a.score);
// A token that is part of a character takes its name from the best ending that completes it.
const nameOf = (ids, i) =>
  endings.find((each) => each.labels && beginsWith(each.ids, ids.slice(0, i + 1)))?.labels[i] ?? names[ids[i]];
const ROW = 64; // pixels, as in style.css
const scoring = ({ ids, sum }) => `${fixed(sum)} / ${ids.length}^${penalty} = ${fixed(sum / ids.length ** penalty, 4)}`;

// What became of a hypothesis at the next step.
function fate(node) {
  const next = steps[node.ids.length];
  if (!next) return { kind: "last", story: "The search stopped here." };
  const own = (listed) => listed.find((each) => beginsWith(each.ids, node.ids));
  const [best, ended] = [own(next.continued), own(next.ended)];
  const ending = ended ? ` If it ends next, it scores ${scoring(ended)}.` : "";
  if (beginsWith(winner, node.ids)) return { kind: "won", story: `It is the beginning of the winner.${ending}` };
  if (own(next.kept)) return { kind: "kept", story: `It was kept for another step.${ending}` };
  const reason = best
    ? ["its best continuation, ", token(names[best.ids.at(-1)]), `, reached a sum of ${fixed(best.sum)}, and the last one kept had ${fixed(next.kept.at(-1).sum)}.`]
    : ["it could not go on."];
  return { kind: "dropped", story: ["It was dropped: ", ...reason, ending] };
}

function ending(node) {
  const rival = node === endings[0] ? "No other ending scores more." : `The best ending scores ${fixed(endings[0].score, 4)}.`;
  return { kind: isWinner(node) ? "won" : "ended", story: `It ends here, and scores ${scoring(node)}. ${rival}` };
}

function tree(story) {
  const lines = svg("svg", { height: ROW * steps.length });
  const across = (column) => `${(100 * (column + 0.5)) / (beam + 1)}%`;
  const draw = (node, column, { kind, story: told }) => {
    const depth = node.ids.length - 1;
    if (depth && kind !== "ended") {
      const parent = steps[depth - 1].kept.findIndex((each) => beginsWith(node.ids, each.ids));
      lines.append(svg("line", { class: kind, x1: across(parent), y1: ROW * depth - 30, x2: across(column), y2: ROW * depth }));
    }
    const element = button(`node.${kind}`, false, () => {
      nodes.forEach((other) => (other.ariaPressed = String(other === element)));
      story.replaceChildren(text("span", spelled(node.ids), " ", told));
    }, token(nameOf(node.ids, depth)), text("small", column < beam ? fixed(node.sum, 2) : fixed(node.score)));
    element.style.gridArea = `${depth + 1} / ${column + 1}`;
    return element;
  };
  const nodes = steps.flatMap(({ kept, ended }) => {
    const best = ended.find(isWinner) ?? endings.find((node) => ended.includes(node));
    return [...kept.map((node, column) => draw(node, column, fate(node))), ...(best ? [draw(best, beam, ending(best))] : [])];
  });
  return text("div.beam",
    text("small", "Step"), text("small.columns", text("span", "Kept: sum"), text("span", "Best ending: score")),
    text("div.numbered", steps.map((_, i) => text("small", i + 1))), el("div.tree", { style: `--columns: ${beam + 1}` }, lines, nodes));
}

// A hypothesis, token by token: two that read alike may be cut differently.
const spelled = (ids) => el("span.spelled", { dir: "auto" }, ids.map((_, i) => token(nameOf(ids, i))));

function beamView() {
  const story = el("p.story", { role: "status" });
  const ranked = endings.filter((each) => each.labels).map((each) =>
    [text(isWinner(each) ? "span.winner" : "span", spelled(each.ids)), fixed(each.sum), each.ids.length, fixed(each.score, 4)]);
  const [live] = steps.at(-1).kept;
  return [
    text("h2", "The search"),
    text("p.answer", `The model found its own translation by beam search. Each row is a step, and holds the ${beam} beginnings with the highest sums of log-probabilities, best first. `,
      "Blue leads to the winner, and a dashed one was dropped at the next step. Choose one to see what became of it."),
    facts.target === null ? "" : preparation(),
    text("div.two",
      text("div", tree(story), story),
      text("div.ranking", text("h3", "Why the winner won"),
        text("p", "Any hypothesis may end at any step, and the ending with the highest score wins.",
          !isWinner(endings[0]) && " Here a lower one was taken, since it keeps more of what must be copied."),
        text("p.formula", `score = sum / tokens^${penalty}`),
        text("p.hint", `The sum is that of the tokens' log-probabilities, and the end counts as a token. ${penalty} is this model's length penalty: `,
          "every token lowers the sum, so a higher penalty favours longer translations."),
        table(["Finished translation", "Sum", "Tokens", "Score"], ranked),
        text("p", `The search stopped after step ${steps.length}, `, steps.length === limit || !live
          ? "which is the limit for this source."
          : `when the best unfinished hypothesis had fallen behind, with ${scoring(live)}.`))),
  ];
}
