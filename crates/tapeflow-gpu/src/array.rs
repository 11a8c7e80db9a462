//! Elements on a GPU.

use std::sync::Arc;

use tapeflow_kernels::strided::View;

use crate::pool::Lease;

/// The types that a GPU computes with.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Element {
    /// A float.
    F32,
    /// An integer.
    I32,
    /// A long integer, which not every adapter has.
    I64,
    /// A flag, which takes a byte on the host and a word on the GPU.
    Bool,
}

impl Element {
    /// Its name in WGSL.
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::Bool => "bool",
        }
    }

    pub(crate) fn width(self) -> usize {
        if self == Self::I64 { 8 } else { 4 }
    }

    pub(crate) fn host_width(self) -> usize {
        if self == Self::Bool { 1 } else { self.width() }
    }
}

/// A contiguous range of elements on a GPU. A clone shares them.
#[derive(Clone)]
pub struct Array {
    pub(crate) lease: Arc<Lease>,
    pub(crate) element: Element,
    pub(crate) start: usize,
    pub(crate) len: usize,
}

impl Array {
    /// `len` of the elements, from number `start` on, without a copy.
    pub fn part(&self, start: usize, len: usize) -> Self {
        Self { start: self.start + start, len, ..self.clone() }
    }

    pub(crate) fn buffer(&self) -> &wgpu::Buffer {
        &self.lease.buffer
    }
}

/// What a kernel reads in row-major order.
#[derive(Clone)]
pub enum Operand {
    /// What a view shows of an array.
    Array(Array, View),
    /// The bits of one value, everywhere. It needs no buffer.
    Scalar(Element, u64),
}

impl Operand {
    /// The one value that `bytes` hold.
    pub fn scalar(element: Element, bytes: &[u8]) -> Self {
        let mut bits = [0; 8];
        bits[..bytes.len()].copy_from_slice(bytes);
        Self::Scalar(element, u64::from_le_bytes(bits))
    }

    pub(crate) fn element(&self) -> Element {
        match self {
            Self::Array(array, _) => array.element,
            Self::Scalar(element, _) => *element,
        }
    }
}

impl From<Array> for Operand {
    fn from(array: Array) -> Self {
        let view = whole(array.len);
        Self::Array(array, view)
    }
}

/// The view of all of `len` elements.
pub(crate) fn whole(len: usize) -> View {
    View::new(0, [(len, 1)])
}
