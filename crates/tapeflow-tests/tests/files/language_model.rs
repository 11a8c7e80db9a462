//! The model of the distilgpt2 example, made tiny, and without that example's dependencies.

#[path = "../../../../examples/distilgpt2/src/model.rs"]
mod model;

use tapeflow::Module;
use tapeflow::optimizers::{Adam, Optimizer};
use tapeflow::saved_model::SavedModel;

use crate::prelude::*;
use crate::scratch;
use model::{Config, Gpt2};

fn tiny(dtype: DType) -> Result<Gpt2> {
    tf::random::set_seed(0);
    Gpt2::new(Config {
        vocabulary: 5,
        positions: 12,
        width: 16,
        heads: 2,
        layers: 2,
        epsilon: 1e-5,
        dtype,
    })
}

/// What follows a 1 depends on what came before it.
fn cycles() -> Tensor {
    tf::tile([[0, 1, 2, 1], [2, 1, 0, 1]], [1, 3])
}

fn train(gpt: &Gpt2, steps: usize) -> Result<()> {
    let adam = Adam::new(&gpt.trainable_variables(), 0.01)?;
    (0..steps).try_for_each(|_| {
        let tape = GradientTape::new();
        adam.minimize(tape, &gpt.loss(&cycles()))
    })
}

#[test]
fn it_learns_a_cycle_and_is_exported_for_any_length() -> Result<()> {
    let (gpt, text) = (tiny(DType::F32)?, cycles());
    train(&gpt, 150)?;
    for uses_cache in [true, false] {
        let generate = |prompt: &[u32], temperature| {
            gpt.generate(prompt, 8, temperature, uses_cache)?.collect::<Result<Vec<_>>>()
        };
        assert_eq!(generate(&[0, 1], 0.0)?, [2, 1, 0, 1, 2, 1, 0, 1]);
        assert_eq!(generate(&[2], 0.01)?, [1, 0, 1, 2, 1, 0, 1, 2]);
    }

    let folder = scratch();
    gpt.exporter()?.save(&folder)?;
    let exported =
        SavedModel::load(&folder)?.signature("serving_default")?.call([("input_ids", &text)])?;
    tf::debugging::assert_near(&exported["logits"], gpt.logits(&text), 1e-4, "")?;

    let file = folder.path().join("model.safetensors");
    tf::io::write(&file, &[("transformer.wte.weight", &gpt.variables()[0])].into())?;
    assert_fails(gpt.load(&file), ErrorKind::NotFound, "\"wpe.weight\"");
    Ok(())
}

#[test]
fn it_learns_through_adapters_alone_and_keeps_that_when_they_are_merged() -> Result<()> {
    let mut gpt = tiny(DType::F32)?;
    let loss = |gpt: &Gpt2| gpt.loss(&cycles()).scalar::<f32>();
    let (before, count) = (loss(&gpt)?, gpt.variables().len());
    gpt.enable_lora(2)?;
    assert_eq!(gpt.trainable_variables().len(), 8);
    train(&gpt, 30)?;
    let after = loss(&gpt)?;
    assert!(after < before - 0.1, "{before} and then {after}");

    gpt.merge_lora()?;
    assert_eq!(gpt.variables().len(), count);
    assert!((loss(&gpt)? - after).abs() < 1e-5);
    Ok(())
}

#[test]
fn in_bf16_it_learns_the_cycle_too_and_is_exported() -> Result<()> {
    let (gpt, text) = (tiny(DType::BF16)?, cycles());
    train(&gpt, 150)?;
    let generated = gpt.generate(&[0, 1], 8, 0.0, true)?.collect::<Result<Vec<_>>>()?;
    assert_eq!(generated, [2, 1, 0, 1, 2, 1, 0, 1]);

    let folder = scratch();
    gpt.exporter()?.save(&folder)?;
    let exported =
        SavedModel::load(&folder)?.signature("serving_default")?.call([("input_ids", &text)])?;
    tf::debugging::assert_near(&exported["logits"], gpt.logits(&text), 0.1, "")
}
