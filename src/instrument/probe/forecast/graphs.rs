//! What each CUDA graph runs, as its last traced launch showed. A counted launch is given the same.

use rustc_hash::FxHashMap;

use crate::notes::What;

/// About 8 MiB. The graph that was traced longest ago makes room, as it may be gone.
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
    /// False for one that is too large by itself.
    pub fn has_room(&self, site: u64) -> bool {
        self.graphs.get(&site).is_none_or(|graph| !graph.is_cut)
    }

    pub fn ran(&mut self, site: u64, launched: u64, node: Node) {
        if self.nodes >= MAX_NODES {
            let others = self.graphs.iter().filter(|(other, _)| **other != site);
            let oldest = others.min_by_key(|(_, graph)| graph.latest_launched).map(|(other, _)| *other);
            let gone = oldest.and_then(|oldest| self.graphs.remove(&oldest));
            self.nodes -= gone.map_or(0, |graph| graph.nodes.len() + graph.latest.len());
        }
        let graph = self.graphs.entry(site).or_default();
        if std::mem::replace(&mut graph.latest_launched, launched) != launched && !graph.latest.is_empty() {
            // A launch that was cut short when tracing stopped must not stand for the graph.
            if graph.latest.len() >= graph.nodes.len() {
                std::mem::swap(&mut graph.nodes, &mut graph.latest);
            }
            self.nodes -= graph.latest.len();
            graph.latest.clear();
        }
        graph.is_cut |= graph.latest.len() >= MAX_NODES / 2;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_graphs_make_room_for_new_ones() {
        let mut graphs = Graphs::default();
        let node = Node { what: What { device: 0, name: Some(0) }, detail: 0, nanos: 10 };
        for launched in 0..400 {
            (0..1000).for_each(|_| graphs.ran(launched / 2, launched + 1, node));
        }
        assert!(graphs.nodes <= MAX_NODES);
        assert_eq!([0, 199].map(|site| graphs.nodes(site, 1e4).count()), [0, 1000]);
    }
}
