//! Candidates for llama.cpp's samplers.

use std::collections::BTreeMap;

use numpy::{PyReadonlyArray1, PyReadwriteArray1};
use pyo3::prelude::*;

use crate::Token;
use crate::sampling::{self, Penalties};

#[pyclass(frozen)]
pub struct Cut(sampling::Cut);

#[pymethods]
impl Cut {
    #[staticmethod]
    fn best(count: usize) -> Self {
        Self(sampling::Cut::Best(count))
    }

    #[staticmethod]
    fn within(distance: f32) -> Self {
        Self(sampling::Cut::Within(distance))
    }

    #[staticmethod]
    fn nucleus(top_p: f32, min_p: f32) -> Self {
        Self(sampling::Cut::Nucleus { top_p, min_p })
    }
}

#[pyclass]
pub struct Picker(sampling::Picker);

#[pymethods]
impl Picker {
    #[new]
    fn new(
        biases: BTreeMap<Token, f32>,
        last_tokens: usize,
        repeat: f32,
        frequency: f32,
        presence: f32,
    ) -> Self {
        let penalties = Penalties {
            last_tokens,
            repeat,
            frequency,
            presence,
        };
        Self(sampling::Picker::new(biases, penalties))
    }

    fn accept(&mut self, token: Token) {
        self.0.accept(token);
    }

    fn pick(
        &self,
        py: Python,
        logits: PyReadonlyArray1<f32>,
        cut: &Cut,
        mut into: PyReadwriteArray1<u32>,
    ) -> PyResult<usize> {
        let (logits, into) = (logits.as_slice()?, into.as_slice_mut()?);
        Ok(py.detach(|| {
            let entries = into.as_chunks_mut().0.iter_mut();
            let filled = entries.zip(self.0.pick(logits, cut.0));
            filled
                .map(|(entry, one)| *entry = [one.token as u32, one.logit.to_bits(), 0])
                .count()
        }))
    }
}
