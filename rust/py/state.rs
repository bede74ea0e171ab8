//! The index of segments and checkpoints.

use numpy::IntoPyArray;
use pyo3::prelude::*;

use super::{NewTokens, Tokens};
use crate::state::{self, ItemId, Kinds};

#[pyclass(frozen, eq, hash, from_py_object, rename_all = "SCREAMING_SNAKE_CASE")]
#[derive(Clone, Copy, PartialEq, Hash)]
pub enum Budget {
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

type Found = (usize, usize, Option<ItemId>);
type Span = (ItemId, usize, usize);
type Placement<'py> = (bool, u8, Option<ItemId>, usize, NewTokens<'py>);

#[pyclass]
pub struct StateIndex(state::StateIndex);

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

    fn total(&self, budget: Budget) -> u64 {
        self.0.total(budget.into())
    }

    fn find(&self, scope: &[u8], tokens: Tokens) -> PyResult<Found> {
        let found = self.0.find(scope, tokens.as_slice()?);
        Ok((found.held_tokens, found.position, found.checkpoint))
    }

    fn spans(&self, scope: &[u8], tokens: Tokens, start: usize) -> PyResult<Vec<Span>> {
        let spans = self.0.spans(scope, tokens.as_slice()?, start).into_iter();
        Ok(spans.map(|at| (at.segment, at.start, at.end)).collect())
    }

    fn placement<'py>(&self, py: Python<'py>, item: ItemId) -> Option<Placement<'py>> {
        let at = self.0.placement(item)?;
        let tokens = at.tokens.into_pyarray(py);
        Some((at.is_checkpoint, at.kinds.0, at.base, at.start, tokens))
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

    fn cut(&mut self, scope: &[u8], tokens: Tokens) -> PyResult<(Vec<ItemId>, Option<ItemId>)> {
        Ok(self.0.cut(scope, tokens.as_slice()?))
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

    fn unsaved_tokens(&self, item: ItemId) -> usize {
        self.0.unsaved_tokens(item)
    }

    fn superseded(&self) -> Vec<ItemId> {
        self.0.superseded()
    }
}
