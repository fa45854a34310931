// Where a graph's nodes go: in columns from left to right, with an edge back for each cycle.

const COLUMN_GAP = 62;
const ROW_HEIGHT = 50;
const LANE_HEIGHT = 20;
const MARGIN = 14;

// Gives each node `x` and `y` (its centre), and each edge `back` and the points it passes `via`.
export function layOut(nodes, edges) {
  for (const node of nodes) {
    Object.assign(node, { column: 0, out: edges.filter((edge) => edge.from === node), feeders: [] });
  }
  for (const node of inFlowOrder(nodes, edges)) {
    for (const { to, back } of node.out) if (!back) to.column = Math.max(to.column, node.column + 1);
  }
  const places = [...nodes, ...edges.flatMap(reserveWay)];
  let [left, bottom] = [MARGIN, 0];
  for (let index = 0; places.some((place) => place.column >= index); index++) {
    const column = places.filter((place) => place.column === index);
    const width = Math.max(0, ...column.map((place) => place.width));
    stack(column);
    for (const place of column) Object.assign(place, { x: left + width / 2, span: width });
    left += width + COLUMN_GAP;
    bottom = Math.max(bottom, ...column.map((place) => place.y));
  }
  const top = Math.min(...places.map((place) => place.y)) - ROW_HEIGHT / 2;
  for (const place of places) place.y -= top;
  return { width: left - COLUMN_GAP + MARGIN, height: bottom - top + ROW_HEIGHT / 2 };
}

// A depth-first walk from the sources. An edge to a node that is still being walked closes a cycle.
function inFlowOrder(nodes, edges) {
  const [order, walking, seen] = [[], new Set(), new Set()];
  const walk = (node) => {
    if (seen.has(node)) return;
    seen.add(node);
    walking.add(node);
    for (const edge of node.out) {
      edge.back = walking.has(edge.to);
      walk(edge.to);
    }
    walking.delete(node);
    order.unshift(node);
  };
  nodes.filter((node) => !edges.some((edge) => edge.to === node)).forEach(walk);
  nodes.forEach(walk);
  return order;
}

// An edge gets a place of its own in each column that it crosses, so that it runs behind no node.
// A back edge also passes directly under both of its nodes.
function reserveWay(edge) {
  const [first, last] = edge.back ? [edge.to, edge.from] : [edge.from, edge.to];
  const inset = edge.back ? 0 : 1;
  let previous = first;
  edge.via = [];
  for (let column = first.column + inset; column <= last.column - inset; column++) {
    const under = [first, last].find((end) => end.column === column);
    previous = { column, width: 0, feeders: [previous], under };
    edge.via.push(previous);
  }
  if (!edge.back) last.feeders.push(previous);
  return edge.via;
}

const mean = (values) => values.reduce((a, b) => a + b, 0) / (values.length || 1);

// Put each place as near as possible to its predecessors.
function stack(column) {
  const free = column.filter((place) => !place.under);
  for (const place of free) place.wish = mean(place.feeders.map((each) => each.y));
  // In a tie, a node with a back edge goes lowest, because that edge passes under it.
  const hasLane = (place) => column.some(({ under }) => under === place);
  free.sort((a, b) => a.wish - b.wish || hasLane(a) - hasLane(b));
  let floor = -Infinity;
  for (const place of free.flatMap((each) => [each, ...column.filter(({ under }) => under === each)])) {
    const half = place.width ? ROW_HEIGHT / 2 : LANE_HEIGHT / 2;
    place.y = Math.max(place.wish ?? -Infinity, floor + half);
    floor = place.y + half;
  }
  const nodes = free.filter((place) => place.width);
  const shift = mean(nodes.map((place) => place.y - place.wish));
  for (const place of column) place.y -= shift;
}
