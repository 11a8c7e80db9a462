//! Building a `Sequential` model, looking into it, and its errors.

use std::sync::Arc;

use tf::layers::*;
use tf::{Module, nn};

use crate::prelude::*;

fn paths(module: &impl Module) -> Vec<String> {
    module.named_variables().into_iter().map(|(path, _)| path).collect()
}

/// Counts its calls in a variable, draws noise, and adds to the loss.
#[derive(Module)]
struct Restless {
    calls: Variable,
}

impl Layer for Restless {
    fn forward(&self, x: Tensor, _: Mode) -> Tensor {
        self.calls.assign_add(1.0).unwrap();
        add_loss(tf::reduce_sum(&x, ..));
        nn::dropout(x, 0.5)
    }
}

#[test]
fn building_assigns_nothing_draws_nothing_and_adds_no_loss() -> Result<()> {
    let draw = || tf::random::uniform([3], 0, 1, DType::F32);
    tf::random::set_seed(1);
    let (expected, calls) = (draw(), v(0));

    tf::random::set_seed(1);
    let build = || Sequential::builder([2]).layer(Restless { calls: calls.clone() }).build();
    let (model, penalties) = with_penalties(&(), build);
    assert_is(draw(), expected);
    assert_is(&calls, 0.0);
    assert!(penalties.is_empty());

    model?.forward(c([[1, 2]]), Mode::Inference).check()?;
    assert_is(&calls, 1.0);
    Ok(())
}

#[test]
fn the_summary_shows_shapes_and_counts_what_is_frozen() -> Result<()> {
    let model = Sequential::builder([-1, 28, 3])
        .conv2d(64, [3, 3])
        .batch_norm()
        .global_average_pooling()
        .dropout(0.5)
        .dense(10)
        .name("head")
        .build()?;
    model.layer_at::<Conv2D>(0)?.set_trainable(false);
    let expected = "\
Layer                                          Output shape    Parameters
-------------------------------------------------------------------------
conv2d (Conv2D)                                [?, ?, 26, 64]       1,792
batch_norm (BatchNorm)                         [?, ?, 26, 64]         256
global_average_pooling (GlobalAveragePooling)  [?, 64]                  0
dropout (Dropout)                              [?, 64]                  0
head (Dense)                                   [?, 10]                650
-------------------------------------------------------------------------
2,698 parameters: 778 trainable, 1,792 frozen, 128 not trained";
    assert_eq!(model.summary().to_string(), expected);
    Ok(())
}

#[test]
fn a_shared_layer_is_saved_and_counted_once() -> Result<()> {
    let shared = Arc::new(Dense::new(2, 2)?);
    let model = Sequential::builder([2]).layer(shared.clone()).layer(shared).build()?;
    assert_eq!(paths(&model), ["dense/kernel", "dense/bias"]);
    assert!(model.summary().to_string().contains("\n6 parameters"));
    model.layer::<Arc<Dense>>("dense_1").map(drop)
}

#[test]
fn paths_are_names_and_outlast_a_layer_of_another_kind() -> Result<()> {
    let inner = Sequential::builder([3]).layer(RmsNorm::new(3)?).build()?;
    let start = || Sequential::builder([2]).dense(3);
    let model = start().layer(inner).dense(1).name("dense_1").dense(1).build()?;
    let kernels: Vec<_> =
        paths(&model).into_iter().filter(|path| !path.ends_with("bias")).collect();
    assert_eq!(
        kernels,
        ["dense/kernel", "sequential/rms_norm/scale", "dense_1/kernel", "dense_2/kernel"]
    );
    assert_eq!(paths(&start().dense(1).build()?), paths(&start().map(nn::relu).dense(1).build()?));
    Ok(())
}

#[test]
fn a_layer_is_found_by_its_name_or_index_and_type() -> Result<()> {
    let model = Sequential::builder([2]).dense(3).map(nn::relu).dense(1).name("head").build()?;
    assert_eq!(model.layer::<Dense>("head")?.kernel(), model.layer_at::<Dense>(2)?.kernel());
    model.layers().take(2).for_each(|(_, layer)| layer.set_trainable(false));
    assert_eq!(model.trainable_variables(), model.layer::<Dense>("head")?.variables());

    assert_fails(model.layer::<Dense>("tail"), ErrorKind::NotFound, r#""dense", "map", "head""#);
    assert_fails(model.layer_at::<Dense>(3), ErrorKind::OutOfRange, "no layer 3 among 3");
    let wrong = r#"layer 2 "head" (Dense) was not added as a `LSTM`"#;
    assert_fails(model.layer::<LSTM>("head"), ErrorKind::InvalidArgument, wrong);
    Ok(())
}

#[test]
fn layers_take_the_dtype_of_the_input() -> Result<()> {
    let wide = Sequential::builder([4, 2]).input_dtype(DType::F64).layer_norm().lstm(3).build()?;
    let y = wide.forward(tf::ones([1, 4, 2], DType::F64), Mode::Inference);
    assert_eq!((y.dtype(), y.dims()?), (DType::F64, &[1, 3][..]));

    let text = Sequential::builder([-1]).embedding(5, 2).conv1d(3, [2]).build()?;
    assert_eq!(text.input_spec(), &tf::TensorSpec::new(DType::I32, [-1, -1]));
    assert_eq!(text.forward(tf::constant([[1i64, 2, 3]]), Mode::Inference).dims()?, [1, 2, 3]);
    Ok(())
}

#[test]
fn an_error_in_building_names_the_layer() {
    let start = || Sequential::builder([4, 4, 1]).conv2d(2, [3, 3]);
    let late = start().conv2d(2, [5, 5]).name("wide").flatten().name("after").dense(0);
    assert_fails(late.build(), ErrorKind::Shape, r#"in layer 1 "wide" (Conv2D)"#);
    let empty = r#"`units` must be above 0, in layer 1 "dense" (Dense)"#;
    assert_fails(start().dense(0).build(), ErrorKind::InvalidArgument, empty);
    let misfit = start().layer(Dense::new(3, 1).unwrap());
    assert_fails(misfit.build(), ErrorKind::Shape, r#"layer 1 "dense" (Dense)"#);
    let unknown = Sequential::builder([-1, 2]).flatten().dense(1);
    assert_fails(unknown.build(), ErrorKind::Shape, "needs the size of the last axis");
}

#[test]
fn a_misused_builder_says_how() {
    let start = || Sequential::builder([2]);
    for (builder, cause) in [
        (start(), "needs a layer"),
        (start().name("a").dense(1), "`name` comes after"),
        (start().dense(1).input_dtype(DType::F64), "`input_dtype` comes before"),
        (start().dense(1).name("a").dense(1).name("a"), r#"two layers are called "a""#),
        (start().dense(1).name("a/b"), "no slash"),
    ] {
        assert_fails(builder.build(), ErrorKind::InvalidArgument, cause);
    }
}

#[test]
fn an_error_in_running_names_the_layer_and_its_line_also_when_compiled() -> Result<()> {
    let (inner, line) = (Sequential::builder([-1]).embedding(3, 2).name("words").build()?, line!());
    let model = Sequential::builder([-1]).input_dtype(DType::I32).layer(inner).gru(1).build()?;
    let call = |ids: Tensor| model.forward(ids, Mode::Inference);
    let (traced, ids) = (tf::function(|ids| Ok(call(ids))), tf::constant([[1, 7]]));
    let place = r#"in layer 0 "words" (Embedding) of layer 0 "sequential" (Sequential)"#;
    let place = format!("{place} at {}:{line}:", file!());
    assert_fails(call(ids.clone()).check(), ErrorKind::OutOfRange, &place);
    assert_fails(traced.call(ids), ErrorKind::OutOfRange, &place);

    let unbatched = call(tf::constant([1, 2])).check();
    assert_fails(
        unbatched,
        ErrorKind::Shape,
        "the model's input should be i32[?, ?], but is i32[2]",
    );
    Ok(())
}

#[test]
fn an_error_in_a_layer_of_ones_own_keeps_its_line() -> Result<()> {
    const LINE: u32 = line!() + 5;
    #[derive(Module)]
    struct Shift;
    impl Layer for Shift {
        fn forward(&self, x: Tensor, _: Mode) -> Tensor {
            x + [1.0, 2.0]
        }
    }
    let y = Sequential::builder([-1]).layer(Shift).build()?.forward(c([[1, 2, 3]]), Mode::Training);
    let place = format!(r#"in layer 0 "shift" (Shift) at {}:{LINE}:"#, file!());
    assert_fails(y.check(), ErrorKind::Shape, &place);
    Ok(())
}

#[test]
fn a_copy_of_a_model_computes_the_same_with_variables_of_its_own() -> Result<()> {
    let model = Sequential::builder([4, 2])
        .layer(UpSampling::new([2]))
        .max_pooling([2])
        .with(|channels| BatchNorm::builder(channels).scale(false).build())
        .map(nn::relu)
        .with(|inputs| Bidirectional::of(|| GRU::builder(inputs, 2).dropout(0.5).build()))
        .layer(ActivityRegularization::new(tf::regularizers::l1(0.1)))
        .reshape([2, 2])
        .build()?;
    let (copy, x) = (model.copy()?, tf::random::normal([3, 4, 2], 0.0, 1.0, DType::F32));
    assert_eq!(paths(&copy), paths(&model));
    assert!(copy.variables().iter().all(|variable| !model.variables().contains(variable)));
    assert_is(copy.forward(x.clone(), Mode::Training), model.forward(x, Mode::Training));
    Ok(())
}

#[test]
fn a_model_is_built_and_run_in_a_graph() -> Result<()> {
    let graph = tf::Graph::new();
    let (y, kernel) = graph.build(|| {
        let model = Sequential::builder([1]).dense(1).build()?;
        Ok((model.forward(c([[2]]), Mode::Inference), model.layer_at::<Dense>(0)?.kernel().value()))
    })?;
    let session = tf::Session::new(&graph);
    session.run(graph.global_variables_initializer(), &[])?;
    assert_is(session.run(&y, &[])?, session.run(&kernel, &[])? * 2);
    Ok(())
}
