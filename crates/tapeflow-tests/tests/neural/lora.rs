//! Low-rank adaptation.

use tapeflow_tests::scratch;
use tf::layers::*;
use tf::nn::Mask;
use tf::optimizers::{Adam, Optimizer};
use tf::{Checkpoint, Module};

use crate::answers::check;
use crate::attention::{noise, randomized};
use crate::prelude::*;

#[test]
fn adapted_layers_match_keras() -> Result<()> {
    fn adapted<L: Lora + Module>(mut layer: L) -> Result<L> {
        layer.enable_lora(2, 1.0)?;
        layer.set_trainable(true);
        Ok(layer)
    }
    check("lora_dense", &adapted(Dense::new(4, 3)?)?, |layer, x| Ok(vec![layer.call(&x[0])]))?;
    check("lora_embedding", &adapted(Embedding::new(6, 3)?)?, |layer, x| {
        Ok(vec![layer.call([[5, 0, 2], [2, 2, 1]]) * &x[0]])
    })?;
    check("lora_attention", &adapted(MultiHeadAttention::new(4, 2, 3)?)?, |layer, x| {
        Ok(vec![layer.call(&x[0], &x[0], Mask::None)])
    })
}

#[derive(Module)]
struct Model(Embedding, MultiHeadAttention, Dense);

impl Model {
    fn new(dtype: DType) -> Result<Self> {
        randomized(Self(
            Embedding::builder(5, 4).dtype(dtype).build()?,
            MultiHeadAttention::builder(4, 2, 3).dtype(dtype).build()?,
            Dense::builder(4, 2).dtype(dtype).build()?,
        ))
    }

    fn parts(&mut self) -> [&mut dyn Lora; 3] {
        [&mut self.0, &mut self.1, &mut self.2]
    }

    fn adapted(mut self) -> Result<Self> {
        self.parts().into_iter().try_for_each(|part| part.enable_lora(2, 4.0))?;
        Ok(self)
    }

    fn answer(&self) -> Tensor {
        self.2.call(self.1.forward(self.0.call([[0, 3, 1], [4, 4, 2]]), Mode::Inference))
    }
}

#[test]
fn only_the_adapters_learn_and_they_are_saved_alone_and_merged() -> Result<()> {
    tf::random::set_seed(0);
    let base = Model::new(DType::F64)?;
    let (before, count) = (base.answer(), base.variables().len());
    let mut model = base.adapted()?;
    assert_eq!(model.answer().to_vec::<f64>()?, before.to_vec::<f64>()?);
    assert_eq!((model.trainable_variables().len(), lora_adapters(&model)?.len()), (12, 18));

    let adam = Adam::new(&model.trainable_variables(), 0.01)?;
    let loss = || tf::reduce_mean(tf::square(model.answer() - noise(0, [2, 3, 2])), ..);
    let first: f64 = loss().scalar()?;
    for _ in 0..30 {
        let tape = GradientTape::new();
        adam.minimize(tape, &loss())?;
    }
    assert!(loss().scalar::<f64>()? < 0.7 * first);

    let (folder, tuned) = (scratch(), model.answer());
    let prefix = folder.path().join("adapters");
    Checkpoint::of(lora_adapters(&model)?).write(&prefix)?;
    let other = Model::new(DType::F64)?.adapted()?;
    Checkpoint::of(lora_adapters(&other)?).restore(&prefix)?;
    assert_is(other.answer(), &tuned);

    model.parts().into_iter().try_for_each(Lora::merge_lora)?;
    assert_is(model.answer(), tuned);
    assert_eq!((model.variables().len(), model.trainable_variables().len()), (count, count));
    Ok(())
}

#[test]
fn the_adapters_of_a_half_precision_model_are_in_f32() -> Result<()> {
    let mut model = randomized(Model::new(DType::F16)?.adapted()?)?;
    assert!(lora_adapters(&model)?.values().all(|factor| factor.dtype() == DType::F32));
    let tuned = model.answer();
    model.parts().into_iter().try_for_each(Lora::merge_lora)?;
    tf::debugging::assert_near((model.answer() - &tuned) / (tf::abs(tuned) + 1), 0, 0.05, "")
}

#[test]
fn a_merge_leaves_a_frozen_layer_frozen() -> Result<()> {
    let mut dense = Dense::new(3, 3)?;
    dense.set_trainable(false);
    dense.enable_lora(1, 1.0).and_then(|()| dense.merge_lora())?;
    assert!(dense.trainable_variables().is_empty());
    dense.kernel().set_trainable(true);
    dense.enable_lora(1, 1.0).and_then(|()| dense.merge_lora())?;
    assert_eq!(dense.trainable_variables(), [dense.kernel().clone()]);
    Ok(())
}

#[test]
fn a_bad_adapter_is_refused_and_changes_nothing() -> Result<()> {
    let mut dense = Dense::new(3, 3)?;
    assert_fails(dense.enable_lora(0, 1.0), ErrorKind::InvalidArgument, "`rank`");
    assert_fails(dense.enable_lora(1, f64::NAN), ErrorKind::InvalidArgument, "`alpha`");
    assert!(dense.kernel().trainable());
    dense.enable_lora(1, 1.0)?;
    assert_fails(dense.enable_lora(1, 1.0), ErrorKind::InvalidArgument, "has an adapter");
    Ok(())
}

#[test]
fn an_adapter_takes_over_a_kernels_penalty_and_refuses_its_constraint() -> Result<()> {
    let builder = MultiHeadAttention::builder(4, 2, 3);
    let counted = builder.clone().kernel_regularizer(|w| tf::cast(tf::size(w), DType::F32));
    let mut model = Sequential::builder([5, 4]).layer(counted.build()?).name("own").build()?;
    let penalty = |model: &Sequential| tf::add_n(with_penalties(model, || ()).1);
    assert_is(penalty(&model), 4 * 24);
    model.layer_mut::<MultiHeadAttention>("own")?.enable_lora(1, 1.0)?;
    assert_is(penalty(&model), 3 * (8 + 3) + (6 + 4));
    assert_is(penalty(&model.copy()?), penalty(&model));

    let mut limited = builder.kernel_constraint(tf::nn::relu).build()?;
    assert_fails(limited.enable_lora(1, 1.0), ErrorKind::Unsupported, "constraint");
    Ok(())
}

#[test]
fn a_restore_neither_drops_an_adapter_nor_rescales_it() -> Result<()> {
    let (folder, x) = (scratch(), tf::ones([1, 3], DType::F32));
    let with_alpha = |alpha| {
        let mut dense = Dense::new(3, 3)?;
        dense.enable_lora(1, alpha).map(|()| dense)
    };
    let (tuned, prefix) = (with_alpha(1.0)?, folder.path().join("tuned"));
    tuned.trainable_variables()[1].assign([[1, 2, 3]])?;
    Checkpoint::new().track("model", &tuned).write(&prefix)?;

    let other = with_alpha(8.0)?;
    Checkpoint::new().track("model", &other).restore(&prefix)?;
    assert_is(other.call(&x), tuned.call(&x));

    let plain = Dense::new(3, 3)?;
    let checkpoint = Checkpoint::new().track("model", &plain);
    assert_fails(checkpoint.restore(&prefix), ErrorKind::InvalidArgument, "`enable_lora`");
    assert_fails(lora_adapters(&plain), ErrorKind::NotFound, "no adapters");
    checkpoint.restore_partial(&prefix)?;
    assert_is(plain.kernel(), tuned.kernel());
    Ok(())
}
