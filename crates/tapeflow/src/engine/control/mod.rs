//! Control flow. Eagerly it is Rust's own. In a trace, the choice is deferred until the graph runs.

mod batch;
mod branch;
mod dormant;
mod draft;
mod export;
mod gradient;
mod iterate;
mod loops;
mod op;
mod products;
mod shared_rows;
mod stacks;
mod tangents;
pub(crate) mod tensor_array;
mod tiny;

pub(crate) use branch::choose;
pub use branch::{cond, switch_case};
pub(crate) use draft::Draft;
pub(crate) use loops::{row_count, stack_each};
pub use loops::{scan, while_loop};
pub(crate) use op::{Control, marked};
pub use tensor_array::TensorArray;
pub(crate) use tensor_array::with_rows;

use crate::engine::error::ensure;
use crate::engine::graph::{flatten, layout};
use crate::engine::tensor::owned_specs;
use crate::{Result, TensorSpec, Traceable};

/// The tightest specs that fit both `specs` and the tensors of `other`. `specs` describe a
/// structure like `model`. Sizes that differ become unknown, and any other difference is an error.
fn common_specs<T: Traceable>(
    specs: &[TensorSpec],
    model: &T,
    other: &T,
    what: &str,
) -> Result<Vec<TensorSpec>> {
    ensure!(layout(model) == layout(other), InvalidArgument, "{what} differ in structure");
    let common = |(a, b): (&TensorSpec, crate::Tensor)| {
        let b = b.spec()?;
        ensure!(a.dtype == b.dtype, DType, "{what} differ in dtype: {a} and {b}");
        ensure!(a.shape.rank() == b.shape.rank(), Shape, "{what} differ in rank: {a} and {b}");
        Ok(TensorSpec::of(a.dtype, a.shape.loosened_for(&b.shape)))
    };
    specs.iter().zip(flatten(other)).map(common).collect()
}

fn specs_of(structure: &impl Traceable) -> Result<Vec<TensorSpec>> {
    owned_specs(&flatten(structure))
}
