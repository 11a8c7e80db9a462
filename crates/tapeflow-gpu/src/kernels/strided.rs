//! Moving elements between views.

use std::sync::Arc;

use tapeflow_kernels::strided::View;

use crate::array::{in_quads, repeats, whole};
use crate::source::Grain;
use crate::{Array, Gpu, Operand, Result};

impl Gpu {
    /// The first `len` elements of `source`, as an array of their own.
    pub fn collect(&self, source: &Operand, len: usize) -> Result<Array> {
        let mut out = self.allocate(source.element(), len)?;
        self.write(source, &whole(len), &mut out).map(|()| out)
    }

    /// Makes `array` safe to write to, by a copy if another shares its buffer.
    pub fn unshare(&self, array: &mut Array) -> Result<()> {
        if Arc::get_mut(&mut array.lease).is_none() {
            *array = self.collect(&array.clone().into(), array.len)?;
        }
        Ok(())
    }

    /// Copies `source` over what `view` shows of `out`.
    pub fn write(&self, source: &Operand, view: &View, out: &mut Array) -> Result<()> {
        self.unshare(out)?;
        let has_quads = out.has_quads() && !repeats(view) && in_quads(view).is_some();
        self.shader("fn element(i: u32) { set_out(place(i), source(i)); }")
            .grain(Grain::quad_if(has_quads && source.has_quads()))
            .operand("source", source)
            .view("place", view)
            .output("out", out)
            .for_each(view.count())
    }
}
