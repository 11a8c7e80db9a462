//! Low-rank adaptation.

use std::collections::BTreeMap;

use crate::engine::error::ensure;
use crate::engine::op::try_compose;
use crate::engine::ops::cast::in_full_precision;
use crate::engine::tensor::like;
use crate::neural::initializers::Initializer;
use crate::{Module, Result, Tensor, Variable, matmul};

/// A layer that can be fine-tuned by low-rank adaptation: its kernel stays as it is, and it learns
/// a change to it, `alpha / rank · a · b`, where `a` and `b` are thin.
///
/// ```
/// use tapeflow::layers::{Dense, Lora, lora_adapters};
/// use tapeflow::{self as tf, Module};
///
/// let mut dense = Dense::new(256, 256)?;
/// dense.enable_lora(4, 8.0)?;
/// assert_eq!(dense.trainable_variables()[0].value().dims()?, [256, 4]);
/// assert_eq!(Vec::from_iter(lora_adapters(&dense)?.into_keys()), ["lora/a", "lora/b", "lora/scale"]);
///
/// dense.merge_lora()?;
/// assert_eq!(dense.variables().len(), 2);
/// # Ok::<(), tf::Error>(())
/// ```
#[diagnostic::on_unimplemented(message = "`{Self}` has no kernel that LoRA can adapt")]
pub trait Lora {
    /// Freezes the layer's weights, biases included, and adds a trainable adapter to each kernel.
    /// The adapter starts as no change. Keras's default for `alpha` is `rank`.
    ///
    /// To train the adapters alone, first [freeze](Module::set_trainable) the whole model. Code
    /// that reads a kernel itself, as a tied output layer does, sees no change until the merge.
    #[track_caller]
    fn enable_lora(&mut self, rank: usize, alpha: f64) -> Result<()>;

    /// Adds the adapters' changes to the kernels and removes the adapters, if there are any. The
    /// layer computes what it did with them, and is trainable if it was before it had them.
    fn merge_lora(&mut self) -> Result<()>;
}

/// The variables of the [adapters](Lora) in `model`, by path. It is an error if there are none. The
/// map is a module, so a checkpoint can save them without the rest of the model.
pub fn lora_adapters(model: &impl Module) -> Result<BTreeMap<String, Variable>> {
    let is_adapter = |path: &str| {
        let mut parts = path.rsplit('/');
        matches!((parts.next(), parts.next()), (Some("a" | "b" | "scale"), Some("lora")))
    };
    let mut found = BTreeMap::from_iter(model.named_variables());
    found.retain(|path, _| is_adapter(path));
    ensure!(!found.is_empty(), NotFound, "the model has no adapters; call `enable_lora` first");
    Ok(found)
}

/// The path, within a layer, of a variable that only an adapter has.
#[cfg(feature = "files")]
pub(crate) const ADAPTER_MARK: &str = "lora/scale";

/// The change to one kernel.
///
/// As in Keras, `a` has the kernel's shape with `rank` for its last size, and `b` maps that axis to
/// the kernel's. For a kernel in half precision they are in `f32`.
#[derive(Debug, Module)]
pub(super) struct Adapter {
    a: Variable,
    b: Variable,
    /// `alpha / rank`. The factors mean nothing without it, so it is saved with them.
    scale: Variable,
    /// Whether each of the layer's own variables was trainable.
    #[module(skip)]
    was_trainable: Vec<bool>,
}

impl Adapter {
    /// Makes an adapter for the `kernel` of `layer`, and freezes the layer.
    #[track_caller]
    pub(super) fn new(
        layer: &impl Module,
        kernel: &Variable,
        rank: usize,
        alpha: f64,
    ) -> Result<Self> {
        try_compose("Lora", [], |[]| {
            ensure!(rank > 0, InvalidArgument, "`rank` must be above 0");
            let is_valid = alpha > 0.0 && alpha.is_finite();
            ensure!(is_valid, InvalidArgument, "`alpha` must be above 0, not {alpha}");
            let is_first = lora_adapters(layer).is_err();
            ensure!(is_first, InvalidArgument, "the layer has an adapter; `merge_lora` it first");
            let is_free = kernel.constraint().is_none();
            ensure!(is_free, Unsupported, "an adapter cannot keep to the kernel's constraint");

            let factor = |name, initializer: Initializer, dims: &[usize]| {
                let first = initializer.sample(dims, kernel.dtype().computed_as());
                let builder = Variable::builder(first).name(name);
                match kernel.regularizer().cloned() {
                    Some(penalty) => builder.regularizer(move |x| penalty.call(x)).build(),
                    None => builder.build(),
                }
            };
            let spec = kernel.traced_spec()?;
            let (&units, inputs) = spec.shape.dims()?.split_last().expect("a kernel has axes");
            let scale = Variable::builder(like(alpha / rank as f64, kernel.dtype().computed_as()));
            let adapter = Self {
                a: factor("lora_a", Initializer::HeUniform, &[inputs, &[rank]].concat())?,
                b: factor("lora_b", Initializer::Zeros, &[rank, units])?,
                scale: scale.name("lora_scale").trainable(false).build()?,
                was_trainable: layer.variables().iter().map(Variable::trainable).collect(),
            };
            layer.set_trainable(false);
            Ok(adapter)
        })
    }

    /// A layer's result `y`, with the change added. `linear` applies a kernel to the layer's input,
    /// in full precision. It is given `a`, so `a · b` is never formed.
    #[track_caller]
    pub(super) fn adapted(&self, y: Tensor, linear: impl FnOnce(Tensor) -> Tensor) -> Tensor {
        in_full_precision(y, |y| y + matmul(linear(self.a.value()) * &self.scale, &self.b))
    }

    /// Adds the change to the `kernel` of `layer`, and thaws what this adapter froze.
    pub(super) fn merge(&self, layer: &impl Module, kernel: &Variable) -> Result<()> {
        kernel.assign(self.adapted(kernel.value(), |a| a))?;
        for (variable, &was_trainable) in layer.variables().iter().zip(&self.was_trainable) {
            variable.set_trainable(was_trainable);
        }
        Ok(())
    }
}

/// Implements [`Lora`] for a layer with one kernel, and a field `lora: Option<Adapter>`.
macro_rules! lora_for {
    ($layer:ty, $kernel:ident) => {
        impl crate::neural::layers::Lora for $layer {
            fn enable_lora(&mut self, rank: usize, alpha: f64) -> crate::Result<()> {
                self.lora = Some(Adapter::new(self, &self.$kernel, rank, alpha)?);
                Ok(())
            }

            fn merge_lora(&mut self) -> crate::Result<()> {
                self.lora.iter().try_for_each(|lora| lora.merge(self, &self.$kernel))?;
                self.lora = None;
                Ok(())
            }
        }
    };
}
pub(super) use lora_for;
