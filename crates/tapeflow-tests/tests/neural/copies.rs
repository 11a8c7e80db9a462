//! Copying a model, and giving it another's weights.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use tapeflow::layers::*;
use tapeflow::{Graph, Module};

use crate::prelude::*;

#[derive(Debug, Module)]
enum Head {
    Linear(Box<Dense>),
    Scaled { scale: Variable },
    Plain,
}

#[derive(Debug, Module)]
struct Zoo<M> {
    generic: M,
    heads: [Head; 3],
    list: Vec<Option<Variable>>,
    slice: Arc<[Variable]>,
    sorted: BTreeMap<String, (Variable, u8)>,
    hashed: HashMap<usize, Variable>,
    title: Box<str>,
    #[module(skip)]
    activation: fn(Tensor) -> Tensor,
}

fn zoo() -> Result<Zoo<Variable>> {
    Ok(Zoo {
        generic: v(1),
        heads: [Head::Linear(Dense::new(2, 1)?.into()), Head::Scaled { scale: v(2) }, Head::Plain],
        list: vec![None, Some(v([3, 4]))],
        slice: [v(5)].into(),
        sorted: [("six".into(), (v(6), 60))].into(),
        hashed: [(7, v(7)), (8, v(8))].into(),
        title: "zoo".into(),
        activation: tf::negative,
    })
}

fn listed(module: &impl Module) -> Vec<String> {
    module.named_variables().iter().map(|(path, variable)| format!("{path}: {variable}")).collect()
}

#[test]
fn a_copy_has_equal_variables_of_its_own() -> Result<()> {
    let original = zoo()?;
    let (copy, before) = (original.copy()?, listed(&original));
    assert_eq!((listed(&copy), before.len()), (before.clone(), 9));
    assert_eq!((&*copy.title, copy.sorted["six"].1), ("zoo", 60));
    assert_is((copy.activation)(c(1)), -1);

    // These updates are in place, and the copy starts on the same memory.
    original.variables().iter().try_for_each(|own| own.assign_add(tf::ones_like(own)))?;
    assert_eq!(listed(&copy), before);
    assert!(listed(&original).iter().all(|line| !before.contains(line)));
    Ok(())
}

#[test]
fn a_copy_is_tied_frozen_and_regularised_as_its_original() -> Result<()> {
    let tied = Variable::builder(3f32).regularizer(tf::square).build()?;
    let empty = Variable::uninitialized(DType::F32, [2]).trainable(false).build()?;
    let original = (tied.clone(), vec![tied.clone()], v(1), empty);
    original.2.set_trainable(false);

    let copy = original.copy()?;
    assert!(copy.0 == copy.1[0] && copy.0 != tied && !copy.3.is_initialized());
    assert_eq!(copy.trainable_variables(), std::slice::from_ref(&copy.0));
    assert_is(tf::stack(with_penalties(&copy, || ()).1, 0), [9]);

    copy.set_trainable(true);
    assert!(copy.2.trainable() && !original.2.trainable() && !copy.3.trainable());
    Ok(())
}

#[test]
fn a_copied_dropout_draws_the_same_masks_from_a_stream_of_its_own() -> Result<()> {
    let (dropout, x) = (Dropout::new(0.5)?, tf::ones([64], DType::F32));
    let copy = dropout.copy()?;
    assert_is(dropout.call(&x, true), copy.call(&x, true));
    Ok(())
}

#[test]
fn a_sequential_model_is_copied_with_its_functions_and_its_shared_layers() -> Result<()> {
    let shared = Arc::new(Dense::new(2, 2)?);
    let inner = Sequential::builder([2]).layer(shared.clone()).map(tf::tanh).build()?;
    let model = Sequential::builder([2]).layer(inner).layer(shared).dense(1).build()?;
    let predict = |model: &Sequential| model.forward(c([[1, 2]]), Mode::Inference);

    let (copy, before) = (model.copy()?, predict(&model));
    assert_eq!((listed(&copy), copy.variables().len()), (listed(&model), 4));
    model.variables().iter().try_for_each(|own| own.assign(tf::zeros_like(own)))?;
    assert_is(predict(&copy), before);
    Ok(())
}

#[test]
fn the_built_in_layers_are_copied_with_their_options() -> Result<()> {
    let mut adapted = Dense::new(4, 4)?;
    adapted.enable_lora(2, 2.0)?;
    let model = Sequential::builder([6])
        .embedding(9, 4)
        .layer(adapted)
        .layer(MultiHeadAttention::new(4, 2, 2)?)
        .reshape([6, 2, 2])
        .layer(UpSampling::new([2, 2]))
        .conv2d(4, [2, 2])
        .layer(SeparableConv2D::new(4, 4, [2, 2])?)
        .layer(BatchNorm::builder(4).scale(false).build()?)
        .layer(GroupNorm::new(4, 2)?)
        .max_pooling([2, 2])
        .reshape([5, 4])
        .layer(ActivityRegularization::new(tf::nn::l2_loss))
        .layer(Bidirectional::new(GRU::new(4, 2)?, GRU::new(4, 2)?)?)
        .layer_norm()
        .dropout(0.5)
        .build()?;

    let (copy, x) = (model.copy()?, tf::constant([[1, 2, 3, 4, 5, 6], [8, 7, 6, 5, 4, 3]]));
    assert!(copy.variables().iter().all(|own| !model.variables().contains(own)));
    assert_is(copy.forward(x.clone(), Mode::Training), model.forward(x, Mode::Training));
    assert_eq!(listed(&copy), listed(&model));
    Ok(())
}

#[test]
fn what_cannot_be_copied_compiles_and_is_named() -> Result<()> {
    #[derive(Debug, Module)]
    struct Locked(Variable, #[module(skip)] Mutex<u8>);

    #[derive(Module)]
    struct Borrowing<'a>(&'a Variable);

    #[derive(Module)]
    struct Unsized<T: ?Sized>(Variable, #[module(skip)] T);

    #[derive(Debug)]
    struct ByHand;

    impl Module for ByHand {
        fn children(&self, _: &mut dyn FnMut(&str, &dyn Module)) {}
    }

    let unsupported = ErrorKind::Unsupported;
    let locked = (0, vec![Locked(v(1), Mutex::new(0))]).copy();
    assert_fails(locked.map(drop), unsupported, "\"1/0/1\", a `std::sync");
    assert_fails(Locked(v(1), Mutex::new(0)).copy(), unsupported, "skipped and not `Clone`");
    assert_fails([ByHand].copy(), unsupported, "ByHand`, cannot be copied");
    assert_fails([Box::new(v(1)) as Box<dyn Module>].copy().map(drop), unsupported, "trait object");
    assert_fails(BTreeMap::from([('a', v(1))]).copy(), unsupported, "strings or integers");
    assert_eq!((Borrowing(&v(1)), &Unsized(v(2), [0u8]) as &Unsized<[u8]>).variables().len(), 2);

    let w = v(1);
    let inside = tf::function(|()| w.copy()).call(());
    assert_fails(inside, ErrorKind::InvalidArgument, "inside a trace");
    let (of_graph, ()) = Graph::new().build(|| Ok((Variable::new(1)?, ())))?;
    assert_fails(of_graph.copy(), ErrorKind::InvalidArgument, "belongs to a graph");
    Ok(())
}

#[test]
fn a_target_is_assigned_eagerly_and_in_a_trace() -> Result<()> {
    let (online, target) = (zoo()?, zoo()?);
    assert_ne!(listed(&target), listed(&online));
    (&target as &dyn Module).assign_from(&online)?;
    assert_eq!(listed(&target), listed(&online));

    let update = tf::function(|()| target.assign_from(&online));
    for value in [10, 20] {
        online.generic.assign(value)?;
        update.call(())?;
        assert_is(&target.generic, value);
    }
    Ok(())
}

#[test]
fn all_values_are_read_before_any_is_assigned() -> Result<()> {
    let (a, b) = (v(1), v(2));
    let swap = |()| (&a, &b).assign_from(&(&b, &a));
    swap(())?;
    assert_is(tf::stack([&a, &b], 0), [2, 1]);
    tf::function(swap).call(())?;
    assert_is(tf::stack([&a, &b], 0), [1, 2]);
    Ok(())
}

#[test]
fn weights_that_do_not_fit_change_nothing_and_are_named() -> Result<()> {
    let dense = Dense::new(2, 1)?;
    dense.set_weights(&[c([[1], [2]]), c([3])])?;
    let (kernel, invalid) = (c([[8], [9]]), ErrorKind::InvalidArgument);

    assert_fails(dense.set_weights(&[kernel.clone(), c([1, 2])]), ErrorKind::Shape, "in \"bias\"");
    assert_fails(dense.set_weights(&[kernel.clone(), tf::exp(1)]), ErrorKind::DType, "Exp");
    assert_fails(dense.set_weights(&[kernel]), invalid, "1 values for 2 variables");
    assert_fails(dense.assign_from(&Dense::new(3, 1)?), ErrorKind::Shape, "in \"kernel\"");
    let unbiased = Dense::builder(2, 1).use_bias(false).build()?;
    assert_fails(dense.assign_from(&unbiased), invalid, "\"bias\" where the other has no more");

    let weights = dense.get_weights()?;
    assert_is(&weights[0], [[1], [2]]);
    assert_is(&weights[1], [3]);
    Ok(())
}

#[test]
fn a_function_that_uses_a_variable_is_not_copied() -> Result<()> {
    let weight = Variable::new(2f32)?;
    let model = tf::layers::Sequential::builder([1]).map(move |x| x * &weight).build()?;
    assert_fails(model.copy(), ErrorKind::Unsupported, "which a copy would share");
    Ok(())
}

#[test]
fn the_state_of_a_dropout_is_no_weight() -> Result<()> {
    let model = tf::layers::Sequential::builder([1]).dropout(0.5).dense(1).build()?;
    model.set_weights(&[tf::constant([[2f32]]), tf::constant([3f32])])?;
    assert_is(&model.get_weights()?[1], [3]);
    Ok(())
}
