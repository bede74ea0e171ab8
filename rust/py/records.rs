//! The index of records, and the LRU of documents.

use numpy::IntoPyArray;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::{NewTokens, Tokens};
use crate::forest::{self, Key};
use crate::records;

#[pyclass(frozen, get_all, eq, hash)]
#[derive(PartialEq, Hash)]
pub struct Record {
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
pub struct RecordIndex(records::Records);

#[pymethods]
impl RecordIndex {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn shared_with(&self, id: &str, tokens: Tokens) -> PyResult<usize> {
        Ok(self.0.shared_with(id, tokens.as_slice()?))
    }

    fn shared_with_others(&mut self, py: Python<'_>, id: &str) -> usize {
        py.detach(|| self.0.shared_with_others(id))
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

    fn tokens<'py>(&mut self, py: Python<'py>, id: &str, start: usize) -> Option<NewTokens<'py>> {
        Some(self.0.tokens(id, start)?.into_pyarray(py))
    }

    fn ids(&self) -> Vec<&str> {
        self.0.ids()
    }

    fn children(&self, id: &str) -> usize {
        self.0.children(id)
    }

    fn remove(&mut self, id: &str) -> bool {
        self.0.remove(id)
    }

    fn export<'py>(&self, py: Python<'py>, id: &str) -> PyResult<Option<Bound<'py, PyTuple>>> {
        let Some(record) = self.0.get(id) else {
            return Ok(None);
        };
        let fields = (
            record.scope.as_slice(),
            record.history.as_slice(),
            &record.parent,
            record.shared,
            record.own.clone().into_pyarray(py),
            &record.aliases,
            record.payload.as_slice(),
        );
        fields.into_pyobject(py).map(Some)
    }

    fn shrink_to(&mut self, bound_bytes: usize) -> Vec<String> {
        self.0.shrink_to(bound_bytes)
    }
}

#[pyclass]
#[derive(Default)]
pub struct Forest(forest::Forest<()>);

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
