//! A compressed token trie with one root per scope.
//!
//! Invariants: only a root has an empty edge; siblings start with different tokens; a node keeps
//! its id and its end position for as long as it exists, through splits and merges.

use std::collections::{BTreeMap, HashMap};
use std::iter::successors;
use std::ops::{Index, IndexMut};

use crate::{Token, common_prefix};

pub type NodeId = usize;

/// What a node carries.
pub trait Payload: Default {
    /// The payload for the first part of this node's edge, when the edge is cut in two.
    fn first_part(&mut self) -> Self;
}

#[derive(Default)]
pub struct Node<T> {
    parent: Option<NodeId>,
    edge: Vec<Token>,
    end: usize,
    children: BTreeMap<Token, NodeId>,
    pub payload: T,
}

impl<T> Node<T> {
    pub fn parent(&self) -> Option<NodeId> {
        self.parent
    }

    pub fn start(&self) -> usize {
        self.end - self.edge.len()
    }

    pub fn end(&self) -> usize {
        self.end
    }

    pub fn children(&self) -> impl ExactSizeIterator<Item = NodeId> {
        self.children.values().copied()
    }
}

/// How far a sequence follows the trie.
#[derive(Clone, Copy)]
pub struct Reach {
    /// The last node entered. The sequence may leave its edge before the end.
    pub node: NodeId,
    pub matched: usize,
}

#[derive(Default)]
pub struct Trie<T> {
    nodes: Vec<Node<T>>,
    free: Vec<NodeId>,
    roots: HashMap<Vec<u8>, NodeId>,
    scopes: HashMap<NodeId, Vec<u8>>,
}

impl<T: Payload> Trie<T> {
    pub fn node_count(&self) -> usize {
        self.nodes.len() - self.free.len()
    }

    pub fn payloads_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.nodes.iter_mut().map(|node| &mut node.payload)
    }

    /// Follows `tokens` as far as they are stored. `None` for an unknown scope.
    pub fn reach(&self, scope: &[u8], tokens: &[Token]) -> Option<Reach> {
        let (mut node, mut matched) = (*self.roots.get(scope)?, 0);
        while matched == self[node].end
            && let Some(&child) = tokens.get(matched).and_then(|t| self[node].children.get(t))
        {
            matched += common_prefix(&self[child].edge, &tokens[matched..]);
            node = child;
        }
        Some(Reach { node, matched })
    }

    /// The node that ends exactly at `tokens`. A new leaf has the default payload.
    pub fn insert(&mut self, scope: &[u8], tokens: &[Token]) -> NodeId {
        let Reach { mut node, matched } = self.reach(scope, tokens).unwrap_or_else(|| {
            let node = self.allocate(Node::default());
            self.roots.insert(scope.to_vec(), node);
            self.scopes.insert(node, scope.to_vec());
            Reach { node, matched: 0 }
        });
        if matched < self[node].end {
            node = self.split(node, matched);
        }
        if matched < tokens.len() {
            let leaf = self.allocate(Node {
                edge: tokens[matched..].to_vec(),
                end: tokens.len(),
                ..Node::default()
            });
            self.link(node, leaf);
            node = leaf;
        }
        node
    }

    /// `node`, then its ancestors up to the root.
    pub fn ancestry(&self, node: NodeId) -> impl Iterator<Item = NodeId> {
        successors(Some(node), |&node| self[node].parent)
    }

    /// `node` and its descendants, parents first.
    pub fn subtree(&self, node: NodeId) -> Vec<NodeId> {
        let mut found = vec![node];
        let mut visited = 0;
        while let Some(&node) = found.get(visited) {
            found.extend(self[node].children());
            visited += 1;
        }
        found
    }

    /// The tokens from position `start` to the end of `node`.
    pub fn tokens(&self, node: NodeId, start: usize) -> Vec<Token> {
        let mut tokens = vec![0; self[node].end.saturating_sub(start)];
        let nodes = self.ancestry(node).map(|id| &self[id]);
        for node in nodes.take_while(|node| node.end > start) {
            let from = node.start().max(start);
            tokens[from - start..node.end - start]
                .copy_from_slice(&node.edge[from - node.start()..]);
        }
        tokens
    }

    /// Removes a childless node. Removing a root forgets its scope.
    pub fn remove_leaf(&mut self, leaf: NodeId) {
        let node = self.release(leaf);
        assert!(node.children.is_empty(), "only a leaf can be removed");
        if let Some(parent) = node.parent {
            self[parent].children.remove(&node.edge[0]);
        } else if let Some(scope) = self.scopes.remove(&leaf) {
            self.roots.remove(&scope);
        }
    }

    /// Undoes a split: the only child of `id` takes over its edge.
    pub fn merge_into_child(&mut self, id: NodeId) {
        let mut node = self.release(id);
        assert_eq!(node.children.len(), 1, "a merge needs an only child");
        let child = node.children().next().expect("counted above");
        node.edge.extend_from_slice(&self[child].edge);
        self[child].edge = node.edge;
        self.link(node.parent.expect("a root is never merged"), child);
    }

    fn split(&mut self, id: NodeId, position: usize) -> NodeId {
        let node = &mut self[id];
        let parent = node.parent.expect("a root has no edge to cut");
        let rest = node.edge.split_off(position - node.start());
        let mut edge = std::mem::replace(&mut node.edge, rest);
        edge.shrink_to_fit();
        let payload = node.payload.first_part();
        let first = self.allocate(Node {
            edge,
            end: position,
            payload,
            ..Node::default()
        });
        self.link(parent, first);
        self.link(first, id);
        first
    }

    fn link(&mut self, parent: NodeId, child: NodeId) {
        let token = self[child].edge[0];
        self[child].parent = Some(parent);
        self[parent].children.insert(token, child);
    }

    fn allocate(&mut self, node: Node<T>) -> NodeId {
        let Some(id) = self.free.pop() else {
            self.nodes.push(node);
            return self.nodes.len() - 1;
        };
        self.nodes[id] = node;
        id
    }

    fn release(&mut self, id: NodeId) -> Node<T> {
        self.free.push(id);
        std::mem::take(&mut self.nodes[id])
    }
}

impl<T> Index<NodeId> for Trie<T> {
    type Output = Node<T>;

    fn index(&self, id: NodeId) -> &Node<T> {
        &self.nodes[id]
    }
}

impl<T> IndexMut<NodeId> for Trie<T> {
    fn index_mut(&mut self, id: NodeId) -> &mut Node<T> {
        &mut self.nodes[id]
    }
}
