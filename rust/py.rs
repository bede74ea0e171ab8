//! The `strata._core` extension: type conversion and nothing else.
//!
//! No call takes long enough to be worth releasing the GIL. `_core.pyi` documents the methods.

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;

use crate::forest::{self, Key};
use crate::state::{self, ItemId, Kinds};
use crate::{Token, json, records};

type Tokens<'py> = PyReadonlyArray1<'py, Token>;
type NewTokens<'py> = Bound<'py, PyArray1<Token>>;

#[pyclass(frozen, eq, hash, from_py_object, rename_all = "SCREAMING_SNAKE_CASE")]
#[derive(Clone, Copy, PartialEq, Hash)]
enum Budget {
    RamBytes,
    DiskBytes,
    Checkpoints,
}

impl From<Budget> for state::Budget {
    fn from(budget: Budget) -> Self {
        match budget {
            Budget::RamBytes => Self::RamBytes,
            Budget::DiskBytes => Self::DiskBytes,
            Budget::Checkpoints => Self::Checkpoints,
        }
    }
}

#[pyclass(frozen, get_all)]
struct Found {
    held_tokens: usize,
    position: usize,
    checkpoint: Option<ItemId>,
}

#[pyclass(frozen, get_all)]
struct Span {
    segment: ItemId,
    start: usize,
    end: usize,
}

#[pyclass(frozen, get_all)]
struct Placement {
    is_checkpoint: bool,
    base: Option<ItemId>,
    start: usize,
    tokens: Py<PyArray1<Token>>,
    kinds: u8,
}

#[pyclass]
struct StateIndex(state::StateIndex);

#[pymethods]
impl StateIndex {
    #[new]
    fn new(segments: bool, checkpoints: bool) -> Self {
        Self(state::StateIndex::new(match (segments, checkpoints) {
            (true, false) => state::Layout::Segments,
            (true, true) => state::Layout::SegmentsAndCheckpoints,
            (false, _) => state::Layout::Whole,
        }))
    }

    fn node_count(&self) -> usize {
        self.0.node_count()
    }

    fn total(&self, budget: Budget) -> u64 {
        self.0.total(budget.into())
    }

    fn find(&self, scope: &[u8], tokens: Tokens) -> PyResult<Found> {
        let found = self.0.find(scope, tokens.as_slice()?);
        Ok(Found {
            held_tokens: found.held_tokens,
            position: found.position,
            checkpoint: found.checkpoint,
        })
    }

    fn spans(&self, scope: &[u8], tokens: Tokens, start: usize) -> PyResult<Vec<Span>> {
        let spans = self.0.spans(scope, tokens.as_slice()?, start).into_iter();
        let convert = |state::Span {
                           segment,
                           start,
                           end,
                       }| Span {
            segment,
            start,
            end,
        };
        Ok(spans.map(convert).collect())
    }

    fn placement(&self, py: Python, item: ItemId) -> Option<Placement> {
        self.0.placement(item).map(|placement| Placement {
            is_checkpoint: placement.is_checkpoint,
            base: placement.base,
            start: placement.start,
            tokens: placement.tokens.into_pyarray(py).unbind(),
            kinds: placement.kinds.0,
        })
    }

    fn tokens<'py>(&self, py: Python<'py>, item: ItemId) -> Option<NewTokens<'py>> {
        Some(self.0.tokens(item)?.into_pyarray(py))
    }

    fn add_segment(&mut self, scope: &[u8], tokens: Tokens, start: usize) -> PyResult<Option<u64>> {
        Ok(self.0.add_segment(scope, tokens.as_slice()?, start))
    }

    fn add_checkpoint(&mut self, scope: &[u8], tokens: Tokens, kinds: u8) -> PyResult<Option<u64>> {
        Ok((self.0).add_checkpoint(scope, tokens.as_slice()?, Kinds(kinds)))
    }

    fn set_ram_bytes(&mut self, item: ItemId, size_bytes: Option<u64>) {
        self.0.set_ram_bytes(item, size_bytes);
    }

    fn set_disk_bytes(&mut self, item: ItemId, size_bytes: Option<u64>) {
        self.0.set_disk_bytes(item, size_bytes);
    }

    fn remove(&mut self, item: ItemId) -> Vec<ItemId> {
        self.0.remove(item)
    }

    fn touch(&mut self, item: ItemId) {
        self.0.touch(item);
    }

    fn mark(&mut self, item: ItemId, kinds: u8) {
        self.0.mark(item, Kinds(kinds));
    }

    fn settle_forks(&mut self) {
        self.0.settle_forks();
    }

    fn pin(&mut self, scope: &[u8], tokens: Tokens) -> PyResult<u64> {
        Ok(self.0.pin(scope, tokens.as_slice()?))
    }

    fn unpin(&mut self, pin: u64) {
        self.0.unpin(pin);
    }

    fn victim(&self, budget: Budget, incoming: Option<ItemId>) -> Option<ItemId> {
        self.0.victim(budget.into(), incoming)
    }

    fn is_durable(&self, item: ItemId) -> bool {
        self.0.is_durable(item)
    }

    fn unsaved_for(&self, item: ItemId) -> Vec<ItemId> {
        self.0.unsaved_for(item)
    }

    fn unsaved(&self) -> Vec<ItemId> {
        self.0.unsaved()
    }

    fn unsaved_and_next_to_go(&self, size_bytes: u64) -> Vec<ItemId> {
        self.0.unsaved_and_next_to_go(size_bytes)
    }

    fn superseded(&self) -> Vec<ItemId> {
        self.0.superseded()
    }
}

#[pyclass(frozen, get_all, eq, hash)]
#[derive(PartialEq, Hash)]
struct Record {
    id: String,
    history: Vec<u8>,
    parent: Option<String>,
    payload: Vec<u8>,
}

impl From<&records::Record> for Record {
    fn from(record: &records::Record) -> Self {
        Self {
            id: record.id.clone(),
            history: record.history.clone(),
            parent: record.parent.clone(),
            payload: record.payload.clone(),
        }
    }
}

#[pyclass]
#[derive(Default)]
struct RecordIndex(records::Records);

#[pymethods]
impl RecordIndex {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn shared_with(&self, id: &str, tokens: Tokens) -> PyResult<usize> {
        Ok(self.0.shared_with(id, tokens.as_slice()?))
    }

    #[expect(clippy::too_many_arguments, reason = "one for each field")]
    fn insert(
        &mut self,
        id: String,
        scope: &[u8],
        history: &[u8],
        parent: Option<String>,
        shared: usize,
        own: Tokens,
        aliases: Vec<String>,
        payload: &[u8],
    ) -> PyResult<bool> {
        Ok(self.0.insert(records::Record {
            id,
            scope: scope.to_vec(),
            history: history.to_vec(),
            parent,
            shared,
            own: own.as_slice()?.to_vec(),
            aliases,
            payload: payload.to_vec(),
        }))
    }

    fn under(&self, history: &[u8]) -> Vec<Record> {
        self.0.under(history).map(Record::from).collect()
    }

    fn named(&self, scope: &[u8], name: &str) -> Option<Record> {
        self.0.named(scope, name).map(Record::from)
    }

    fn tokens<'py>(&mut self, py: Python<'py>, id: &str) -> Option<NewTokens<'py>> {
        Some(self.0.tokens(id)?.into_pyarray(py))
    }

    fn shrink_to(&mut self, bound_bytes: usize) -> Vec<String> {
        self.0.shrink_to(bound_bytes)
    }
}

#[pyclass]
#[derive(Default)]
struct Forest(forest::Forest<()>);

#[pymethods]
impl Forest {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn size_bytes(&self) -> usize {
        self.0.size_bytes()
    }

    fn insert(&mut self, parent: Option<Key>, size_bytes: usize) -> Key {
        self.0.insert((), parent, size_bytes)
    }

    fn touch(&mut self, key: Key) {
        self.0.touch(key);
    }

    fn resize(&mut self, key: Key, size_bytes: usize) {
        self.0.resize(key, size_bytes);
    }

    fn is_leaf(&self, key: Key) -> bool {
        self.0.is_leaf(key)
    }

    fn oldest_leaf(&self) -> Option<Key> {
        self.0.oldest_leaf()
    }

    fn remove(&mut self, key: Key) {
        self.0.remove(key);
    }
}

#[pyfunction]
fn json_shape(text: &[u8]) -> (usize, usize) {
    let shape = json::shape(text);
    (shape.depth, shape.values)
}

#[pymodule]
mod _core {
    #[pymodule_export]
    use super::{
        Budget, Forest, Found, Placement, Record, RecordIndex, Span, StateIndex, json_shape,
    };
}
