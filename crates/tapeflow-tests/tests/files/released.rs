//! What released versions stored.

use tapeflow::data::{RecordReader, parse_example};
use tapeflow::debugging::assert_near;
use tapeflow::layers::{BatchNorm, Dense, Dropout, Embedding, LSTM};
use tapeflow::optimizers::{AdamW, Optimizer};
use tapeflow::saved_model::SavedModel;
use tapeflow::{Checkpoint, CheckpointManager, Module};

use crate::fixture;
use crate::prelude::*;

#[derive(Module)]
struct Net {
    embedding: Embedding,
    lstm: LSTM,
    norm: BatchNorm,
    dropout: Dropout,
    head: Dense,
}

impl Net {
    fn new() -> Result<Self> {
        let (embedding, lstm, norm) = (Embedding::new(6, 3)?, LSTM::new(3, 4)?, BatchNorm::new(4)?);
        Ok(Self { embedding, lstm, norm, dropout: Dropout::new(0.3)?, head: Dense::new(4, 1)? })
    }

    fn call(&self, tokens: &Tensor, training: bool) -> Tensor {
        let hidden = self.norm.call(self.lstm.call(self.embedding.call(tokens)), training);
        self.head.call(self.dropout.call(hidden, training))
    }
}

#[test]
fn a_released_run_opens_and_goes_on_to_the_same_weights() -> Result<()> {
    let folder = fixture("released/a199446");
    let (net, tokens) = (Net::new()?, tf::constant([[0, 1, 2], [3, 4, 5], [5, 1, 1], [2, 0, 4]]));
    let weights = net.trainable_variables();
    let adam = AdamW::new(&weights, 0.05)?;
    let checkpoint = Checkpoint::new().track("net", &net).track("optimizer", &adam);
    CheckpointManager::new(folder.join("checkpoints")).restore_latest(&checkpoint)?.unwrap();

    let record = RecordReader::open(folder.join("x.tfrecord.gz"))?.next().unwrap()?;
    let y = tf::reshape(parse_example(&record)?.get("y")?, [4, 1]);
    assert_near(net.call(&tokens, false), &y, 1e-5, "the restored model")?;
    let exported = SavedModel::load(folder.join("exported"))?;
    let outputs = exported.signature("serving_default")?.call([("x", &tokens)])?;
    assert_near(&outputs["y"], &y, 1e-5, "the exported model")?;

    for _ in 0..3 {
        let tape = GradientTape::new();
        let loss = tf::reduce_mean(tf::square(net.call(&tokens, true) - 1), ..);
        adam.apply(&tape.gradient(&loss, &weights)?)?;
    }
    let later = Net::new()?;
    tf::io::read(folder.join("later.safetensors"))?.assign_to(&later)?;
    assert_near(net.call(&tokens, false), later.call(&tokens, false), 1e-4, "three steps later")
}
