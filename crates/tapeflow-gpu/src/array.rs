//! Elements on a GPU, and their way there and back.

use std::sync::Arc;

use tapeflow_kernels::strided::View;

use crate::pool::{Lease, Writer};
use crate::{Error, Gpu, Result};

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
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::Bool => "bool",
        }
    }

    fn width(self) -> usize {
        if self == Self::I64 { 8 } else { 4 }
    }

    pub(crate) fn host_width(self) -> usize {
        if self == Self::Bool { 1 } else { self.width() }
    }
}

/// A run of elements on a GPU. A clone shares them.
#[derive(Clone)]
pub struct Array {
    lease: Arc<Lease>,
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

impl Gpu {
    /// Whether the adapter has this type.
    pub fn holds(&self, element: Element) -> bool {
        element != Element::I64 || self.driver.has_i64
    }

    /// An array of stale values, for a kernel to fill.
    pub fn allocate(&self, element: Element, len: usize) -> Result<Array> {
        self.allocate_for(Writer::Dispatch, element, len)
    }

    fn allocate_for(&self, writer: Writer, element: Element, len: usize) -> Result<Array> {
        if !self.holds(element) {
            return Err(Error::NoKernel);
        }
        let lease = self.lease(len.saturating_mul(element.width()) as u64, writer)?;
        Ok(Array { lease: Arc::new(lease), element, start: 0, len })
    }

    /// The array of the elements that `bytes` hold.
    pub fn upload(&self, element: Element, bytes: &[u8]) -> Result<Array> {
        let array =
            self.allocate_for(Writer::Upload, element, bytes.len() / element.host_width())?;
        if element == Element::Bool {
            let words: Vec<u32> = bytes.iter().map(|&flag| flag.into()).collect();
            self.send(array.buffer(), bytemuck::cast_slice(&words))?;
        } else {
            self.send(array.buffer(), bytes)?;
        }
        Ok(array)
    }

    /// Waits for the elements of `array`, and writes them to `out`.
    pub fn read(&self, array: &Array, out: &mut [u8]) -> Result<()> {
        let [start, len] = [array.start, array.len].map(|n| (n * array.element.width()) as u64);
        self.fetch(array.buffer(), start, len, |bytes| match array.element {
            Element::Bool => {
                out.iter_mut().zip(bytes.chunks(4)).for_each(|(flag, word)| *flag = word[0]);
            }
            _ => out.copy_from_slice(bytes),
        })
    }

    /// Makes `array` safe to write to, by a copy if another shares its buffer.
    pub fn unshare(&self, array: &mut Array) -> Result<()> {
        if Arc::get_mut(&mut array.lease).is_none() {
            *array = self.collect(&array.clone().into(), array.len)?;
        }
        Ok(())
    }
}
