use tapeflow::data::Batches;
use tapeflow::io::NamedTensors;
use tapeflow::layers::{BatchNorm, Dense, Dropout};
use tapeflow::optimizers::{Adam, Optimizer};
use tapeflow::{Checkpoint, Module};

use crate::prelude::*;
use crate::scratch;

#[derive(Module)]
struct Run {
    model: (Dense, BatchNorm, Dropout, Dense),
    adam: Adam,
}

impl Run {
    fn new(seed: u64) -> Result<Self> {
        tf::random::set_seed(seed);
        let model =
            (Dense::new(5, 16)?, BatchNorm::new(16)?, Dropout::new(0.3)?, Dense::new(16, 1)?);
        Ok(Self { adam: Adam::new(&model.trainable_variables(), 0.01)?, model })
    }

    fn train(&self, epochs: std::ops::Range<usize>) -> Result<()> {
        let x = tf::random::stateless_normal([40, 5], [1, 2], 0.0, 1.0, DType::F32);
        let batches =
            Batches::new((tf::reduce_sum(tf::sin(&x), tf::keep_dims(1)), x), 8)?.shuffle(3);
        let ((first, norm, dropout, last), variables) =
            (&self.model, self.model.trainable_variables());
        let step = tf::function(|(y, x): (Tensor, Tensor)| {
            let tape = GradientTape::new();
            let guess = last.call(dropout.call(tf::nn::relu(norm.call(first.call(x), true)), true));
            self.adam.apply(&tape.gradient(tf::reduce_mean(tf::square(guess - y), ..), &variables)?)
        });
        epochs.flat_map(|epoch| batches.epoch(epoch)).try_for_each(|batch| step.call(batch))
    }
}

#[test]
fn training_that_is_stopped_and_restored_gives_the_same_bits() -> Result<()> {
    let (unbroken, stopped, resumed, folder) =
        (Run::new(0)?, Run::new(0)?, Run::new(1)?, scratch());
    unbroken.train(0..4)?;
    stopped.train(0..2)?;
    Checkpoint::of(&stopped).write(folder.path().join("ckpt"))?;
    Checkpoint::of(&resumed).restore(&folder)?;
    resumed.train(2..4)?;

    let [unbroken, stopped, resumed] =
        [unbroken, stopped, resumed].map(|run| NamedTensors::of(&run).unwrap());
    let is_same = |other: &NamedTensors, name| {
        tf::reduce_all(tf::equal(&unbroken[name], &other[name]), ..).scalar::<bool>().unwrap()
    };
    assert_eq!(
        unbroken.names().filter(|name| !is_same(&resumed, name)).collect::<Vec<_>>(),
        [""; 0]
    );
    assert!(
        ["model/0/kernel", "model/2/generator/state", "adam/slots/0/v"]
            .iter()
            .all(|name| !is_same(&stopped, name))
    );
    Ok(())
}
