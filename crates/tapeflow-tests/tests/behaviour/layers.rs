//! Modules, layers, initializers and batches.

use std::collections::HashMap;

use tapeflow::data::Batches;
use tapeflow::initializers::Initializer;
use tapeflow::layers::{BatchNorm, Conv2D, Dense, Dropout, Embedding, LayerNorm};
use tapeflow::{Module, math};

use crate::prelude::*;

#[test]
fn a_derived_module_lists_each_variable_once_under_its_path() -> Result<()> {
    #[derive(Module)]
    struct Pair<M>(M, usize);

    #[derive(Module)]
    enum Head {
        Linear { r#type: Box<dyn Module> },
        Identity,
    }

    #[derive(Module)]
    struct Model<F> {
        blocks: Vec<Pair<Option<Variable>>>,
        heads: HashMap<&'static str, Head>,
        tied: Variable,
        norm: BatchNorm,
        #[module(skip)]
        _hidden: (Variable, F),
    }

    let shared = v(1);
    let model = Model {
        blocks: vec![Pair(None, 0), Pair(Some(shared.clone()), 1)],
        heads: [
            ("z", Head::Linear { r#type: Box::new(v(2)) }),
            ("b", Head::Identity),
            ("a", Head::Linear { r#type: Box::new([v(3)]) }),
        ]
        .into(),
        tied: shared,
        norm: BatchNorm::new(2)?,
        _hidden: (v(4), || ()),
    };

    let paths: Vec<_> = model.named_variables().into_iter().map(|(path, _)| path).collect();
    assert_eq!(
        paths.join(" "),
        "blocks/1/0 heads/a/type/0 heads/z/type norm/gamma norm/beta norm/moving_mean norm/moving_variance"
    );
    assert_eq!(model.trainable_variables(), model.variables()[..5]);
    Ok(())
}

#[test]
fn layers_apply_their_weights() -> Result<()> {
    let kernel = Initializer::Value(c([[1, 2], [3, 4]]));
    let dense = Dense::builder(2, 2)
        .kernel_initializer(kernel)
        .bias_initializer(Initializer::Ones)
        .build()?;
    assert_is(dense.call([[[1, 1]], [[1, 0]]]), [[[5, 7]], [[2, 3]]]);

    let conv = Conv2D::builder(1, 1, [1, 2])
        .strides([1, 2])
        .kernel_initializer(Initializer::Constant(2.0));
    let conv = conv.bias_initializer(Initializer::Ones).dtype(DType::F64).build()?;
    assert_is(conv.call([[[[1], [2], [3], [4]]]]), [[[[7], [15]]]]);

    let embedding = Embedding::new(3, 2)?;
    embedding.embeddings().assign([[1, 2], [3, 4], [5, 6]])?;
    assert_is(embedding.call([[2, 0]]), [[[5, 6], [1, 2]]]);

    let norm = LayerNorm::builder(2).epsilon(3.0).build()?;
    norm.beta().assign([10, 20])?;
    assert_is(norm.call([[1, 3]]), [[9.5, 20.5]]);
    assert_fails(norm.call([[1]]).check(), ErrorKind::Shape, "LayerNorm");
    Ok(())
}

#[test]
fn batch_normalization_follows_keras() -> Result<()> {
    let (norm, x) = (BatchNorm::builder(2).momentum(0.9).build()?, c([[1, 2], [3, 8], [8, 5]]));
    assert_is(
        norm.call(&x, true),
        [[-1.0189904, -1.2246429], [-0.3396635, 1.2246428], [1.3586539, 0.0]],
    );
    assert_is(
        norm.call(&x, false),
        [[0.45128512, 1.2243367], [1.9555688, 6.121684], [5.7162786, 3.67301]],
    );
    assert_fails(norm.call([[1], [2]], true).check(), ErrorKind::Shape, "[batch, ..., 2]");
    assert_is(norm.moving_mean(), [0.4, 0.5]);
    assert_is(norm.moving_variance(), [1.7666667, 1.5]);

    let exact = BatchNorm::builder(2).dtype(DType::F64).build()?;
    tf::debugging::check_gradients(|x| Ok(exact.call(&x[0], true)), &[tf::cast(x, DType::F64)], 2)
}

#[test]
fn a_dropout_layer_draws_anew_and_only_in_training() -> Result<()> {
    let (dropout, x) = (Dropout::new(0.5)?, c([1; 200]));
    assert_is(dropout.call(&x, false), &x);
    assert_ne!(dropout.call(&x, true).to_vec::<f32>()?, dropout.call(&x, true).to_vec::<f32>()?);
    assert_eq!((dropout.variables().len(), dropout.trainable_variables().len()), (1, 0));
    assert_fails(Dropout::new(-0.1), ErrorKind::InvalidArgument, "rate");
    Ok(())
}

#[test]
fn initializers_have_the_variance_that_their_fans_call_for() -> Result<()> {
    use Initializer::*;
    tf::random::set_seed(3);
    let (fan_in, fan_out) = (9.0 * 50.0, 9.0 * 100.0);
    for (initializers, variance) in [
        ([GlorotUniform, GlorotNormal], 2.0 / (fan_in + fan_out)),
        ([HeUniform, HeNormal], 2.0 / fan_in),
        ([LecunUniform, LecunNormal], 1.0 / fan_in),
        (
            [
                RandomUniform { minval: -3.0, maxval: 3.0 },
                RandomNormal { mean: 0.0, stddev: 3f64.sqrt() },
            ],
            3.0,
        ),
    ] {
        for initializer in initializers {
            let found =
                math::reduce_mean(tf::square(initializer.sample([3, 3, 50, 100], DType::F64)), ..);
            assert!((found.scalar::<f64>()? / variance - 1.0).abs() < 0.03, "{initializer:?}");
        }
    }
    Ok(())
}

#[test]
fn shuffled_batches_keep_rows_together_and_cover_each_once() -> Result<()> {
    let rows = tf::range(0, 50, 1);
    let batches = Batches::new((&rows, [&rows * 2]), 16)?.shuffle(1);
    let order = |epoch| {
        let labels = batches.epoch(epoch).map(|(rows, [doubled])| {
            assert_is(&rows * 2, doubled);
            rows
        });
        tf::concat(labels, 0).to_vec::<i32>().unwrap()
    };
    let mut first = order(0);
    assert_eq!(first, order(0));
    assert_ne!(first, order(1));
    first.sort();
    assert_is(first, &rows);

    let whole = Batches::new(&rows, 16)?.drop_remainder(true);
    assert_is(tf::concat(whole.epoch(0), 0), rows.slice(s![..48]));
    assert_fails(Batches::new((&rows, c([1])), 4), ErrorKind::Shape, "50 rows, and another 1");
    Ok(())
}
