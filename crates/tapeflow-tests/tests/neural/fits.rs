//! Whole fits against Keras's, from the same first weights.

use tf::data::Batches;
use tf::layers::*;
use tf::losses::*;
use tf::metrics::{Accuracy, MeanAbsoluteError};
use tf::optimizers::{Adam, AdamW, RmsProp, Sgd};
use tf::train::{EarlyStopping, History, Losses, ReduceLrOnPlateau, Trainer};
use tf::{Module, constraints, nn, regularizers};

use crate::answers::stored;
use crate::prelude::*;

/// The variables that Keras calls weights, which leave out the states of generators.
fn weights(model: &impl Module) -> Vec<Variable> {
    model.variables().into_iter().filter(|variable| variable.dtype().is_floating()).collect()
}

/// Gives `model` the first weights of a case, and returns that case's data.
fn start<const N: usize>(case: &str, model: &impl Module) -> Result<[Tensor; N]> {
    weights(model).iter().zip(stored(case, "w")).try_for_each(|(own, first)| own.assign(first))?;
    Ok(stored(case, "x").try_into().unwrap())
}

fn check(case: &str, model: &impl Module, history: History, measures: usize) -> Result<()> {
    let near = |found: Tensor, expected: &Tensor, what: &str| {
        assert_eq!(found.dims()?, expected.dims()?, "{what}");
        tf::debugging::assert_near(tf::cast(found, DType::F32), expected, 1e-4, what)
    };
    let (found, expected) = (weights(model), stored(case, "y"));
    assert_eq!((found.len(), history.epochs()[0].iter().count()), (expected.len(), measures));
    for (name, _) in history.epochs()[0].iter() {
        near(tf::constant(history.get(name)?), &stored(case, name)[0], name)?;
    }
    found.iter().zip(&expected).try_for_each(|(own, theirs)| near(own.value(), theirs, own.name()))
}

fn cross_entropy(labels: Tensor, logits: Tensor) -> Tensor {
    sparse_categorical_crossentropy(labels, logits, Scores::Logits)
}

#[test]
fn a_table_with_weights_a_regulariser_a_constraint_and_callbacks() -> Result<()> {
    let hidden = Dense::builder(5, 8)
        .kernel_regularizer(regularizers::l2(0.01))
        .kernel_constraint(constraints::max_norm(1.0, 0));
    let model = Sequential::builder([5]).layer(hidden.build()?).map(nn::relu).dense(3).build()?;
    let [x, y, held_out, held_out_y, weights] = start("fit_table", &model)?;
    let adam = AdamW::new(&model.trainable_variables(), 0.05)?;
    let trainer = Trainer::new(&model, adam, cross_entropy).metric(Accuracy::new());
    let trainer = trainer.class_weights([2.0, 0.5, 1.0]);

    let history = (trainer.fit(Batches::new((x, y), 8)?).epochs(30).verbose(false))
        .validation(Batches::new((held_out, held_out_y, weights), 8)?)
        .callback(ReduceLrOnPlateau::new("val_loss").factor(0.5).patience(2))
        .callback(EarlyStopping::new("val_loss").patience(5).restore_best_weights(true))
        .run()?;
    check("fit_table", &model, history, 5)
}

#[test]
fn images_with_batch_statistics_accumulated_gradients_and_averaged_weights() -> Result<()> {
    let model = Sequential::builder([6, 6, 2])
        .with(|channels| Conv2D::builder(channels, 4, [3, 3]).use_bias(false).build())
        .batch_norm()
        .map(nn::relu)
        .max_pooling([2, 2])
        .flatten()
        .dense(1)
        .map(tf::sigmoid)
        .build()?;
    let [x, y] = start("fit_images", &model)?;
    let sgd = Sgd::new(&model.trainable_variables(), 0.1)?.momentum(0.9);
    let sgd = sgd.gradient_accumulation_steps(2).use_ema(true).ema_momentum(0.5);
    let loss = |y, p| binary_crossentropy(y, p, Scores::Probabilities);
    let trainer = Trainer::new(&model, sgd, loss).metric(Accuracy::new());

    let batches = Batches::new((x, y), 6)?;
    let history = trainer.fit(&batches).epochs(4).validation(&batches).verbose(false).run()?;
    check("fit_images", &model, history, 4)
}

#[test]
fn words_whose_padding_is_masked() -> Result<()> {
    let model = Sequential::builder([-1])
        .input_dtype(DType::I32)
        .layer(Embedding::builder(9, 4).mask_zero(true).build()?)
        .with(|features| LSTM::builder(features, 5).return_sequences(true).build())
        .dense(3)
        .build()?;
    let [x, y, weights] = start("fit_words", &model)?;
    let optimizer = RmsProp::new(&model.trainable_variables(), 0.02)?;
    let trainer = Trainer::new(&model, optimizer, cross_entropy).metric(Accuracy::new());

    let history = trainer.fit(Batches::new((x, y, weights), 4)?).epochs(4).verbose(false).run()?;
    check("fit_words", &model, history, 2)
}

type Pair = (Tensor, Tensor);

#[derive(Module)]
struct TwoHeads {
    hidden: Dense,
    sold: Dense,
    price: Dense,
}

impl Layer<Pair, Pair> for TwoHeads {
    fn forward(&self, (a, b): Pair, _: Mode) -> Pair {
        let hidden = tf::tanh(self.hidden.call(tf::concat([a, b], 1)));
        (self.sold.call(&hidden), self.price.call(hidden))
    }
}

#[test]
fn two_inputs_and_two_outputs() -> Result<()> {
    let (sold, price) = (Dense::new(6, 1)?, Dense::new(6, 1)?);
    let model = TwoHeads { hidden: Dense::new(5, 6)?, sold, price };
    let [a, b, sold, price] = start("fit_heads", &model)?;
    let loss = |y: Pair, p: Pair| {
        Losses::default().term("sold", binary_crossentropy(y.0, p.0, Scores::Logits), 1.0).term(
            "price",
            mean_squared_error(y.1, p.1),
            0.2,
        )
    };
    let trainer = Trainer::new(&model, Adam::new(&model.trainable_variables(), 0.03)?, loss)
        .metric_of("price", MeanAbsoluteError::new(), |y, p| (y.1.clone(), p.1.clone()));

    let batches = Batches::new(((a, b), (sold, price)), 6)?;
    check("fit_heads", &model, trainer.fit(batches).epochs(5).verbose(false).run()?, 4)
}
