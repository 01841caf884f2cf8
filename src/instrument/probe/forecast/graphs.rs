//! What each CUDA graph runs, as its last traced launch showed. A counted launch is given the same.

use rustc_hash::FxHashMap;

use crate::notes::What;

/// About 8 MiB. A graph that finds no room is always traced.
const MAX_NODES: usize = 262_144;

#[derive(Clone, Copy)]
pub struct Node {
    pub what: What,
    pub detail: u64,
    pub nanos: u64,
}

#[derive(Default)]
struct Graph {
    /// Of a launch that a later one has followed, so that all its records are in.
    nodes: Vec<Node>,
    latest: Vec<Node>,
    latest_launched: u64,
    is_cut: bool,
}

#[derive(Default)]
pub struct Graphs {
    graphs: FxHashMap<u64, Graph>,
    nodes: usize,
}

impl Graphs {
    pub fn has_room(&self, site: u64) -> bool {
        self.graphs.get(&site).map_or(self.nodes < MAX_NODES, |graph| !graph.is_cut)
    }

    pub fn ran(&mut self, site: u64, launched: u64, node: Node) {
        let graph = self.graphs.entry(site).or_default();
        if std::mem::replace(&mut graph.latest_launched, launched) != launched && !graph.latest.is_empty() {
            // A launch that was cut short when tracing stopped must not stand for the graph.
            if graph.latest.len() >= graph.nodes.len() {
                std::mem::swap(&mut graph.nodes, &mut graph.latest);
            }
            self.nodes -= graph.latest.len();
            graph.latest.clear();
        }
        graph.is_cut |= self.nodes >= MAX_NODES && graph.nodes.is_empty();
        if !graph.is_cut {
            graph.latest.push(node);
            self.nodes += 1;
        }
    }

    /// Its nodes, with their kernels stretched to take `nanos` in all.
    pub fn nodes(&self, site: u64, nanos: f64) -> impl Iterator<Item = Node> {
        let nodes = self.graphs.get(&site).map_or(&[][..], |graph| &graph.nodes);
        let traced: u64 = nodes.iter().filter_map(|node| node.what.name.and(Some(node.nanos))).sum();
        let stretch = nanos / traced.max(1) as f64;
        nodes.iter().map(move |node| match node.what.name {
            Some(_) => Node { nanos: (node.nanos as f64 * stretch).round() as u64, ..*node },
            None => *node,
        })
    }
}
