//! The model of the distilgpt2 example, made tiny, and without that example's dependencies.

#[path = "../../../../examples/distilgpt2/src/model.rs"]
mod model;

use tapeflow::Module;
use tapeflow::optimizers::{Adam, Optimizer};
use tapeflow::saved_model::SavedModel;

use crate::prelude::*;
use crate::scratch;
use model::{Config, Gpt2};

#[test]
fn it_learns_a_cycle_and_is_exported_for_any_length() -> Result<()> {
    tf::random::set_seed(0);
    let gpt = Gpt2::new(Config {
        vocabulary: 5,
        positions: 12,
        width: 16,
        heads: 2,
        layers: 2,
        epsilon: 1e-5,
    })?;
    // What follows a 1 depends on what came before it.
    let (text, weights) =
        (tf::tile([[0, 1, 2, 1], [2, 1, 0, 1]], [1, 3]), gpt.trainable_variables());
    let adam = Adam::new(&weights, 0.01)?;
    for _ in 0..150 {
        let tape = GradientTape::new();
        adam.apply(&tape.gradient(gpt.loss(&text), &weights)?)?;
    }
    assert_eq!(gpt.generate(&[0, 1], 8, 0.0)?, [2, 1, 0, 1, 2, 1, 0, 1]);
    assert_eq!(gpt.generate(&[2], 8, 0.01)?, [1, 0, 1, 2, 1, 0, 1, 2]);

    let folder = scratch();
    gpt.exporter()?.save(&folder)?;
    let exported =
        SavedModel::load(&folder)?.signature("serving_default")?.call([("input_ids", &text)])?;
    tf::debugging::assert_near(&exported["logits"], gpt.logits(&text), 1e-4, "")?;
    assert_fails(
        gpt.load([("transformer.wte.weight", &weights[0])].into()),
        ErrorKind::NotFound,
        "\"wpe.weight\"",
    );
    Ok(())
}
