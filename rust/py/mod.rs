//! The `strata._core` extension: type conversion and nothing else.
//!
//! Only a pass over logits is worth releasing the GIL for. `_core.pyi` documents the methods.

mod drafts;
mod records;
mod sampling;
mod state;

use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;

use crate::{Token, json};

type Tokens<'py> = PyReadonlyArray1<'py, Token>;
type NewTokens<'py> = Bound<'py, PyArray1<Token>>;

#[pyfunction]
fn json_shape(text: &[u8]) -> (usize, usize) {
    let shape = json::shape(text);
    (shape.depth, shape.values)
}

#[pymodule]
mod _core {
    #[pymodule_export]
    use super::drafts::{DraftedReply, Drafter};
    #[pymodule_export]
    use super::json_shape;
    #[pymodule_export]
    use super::records::{Forest, Record, RecordIndex};
    #[pymodule_export]
    use super::sampling::{Cut, Picker};
    #[pymodule_export]
    use super::state::{Budget, StateIndex};
}
