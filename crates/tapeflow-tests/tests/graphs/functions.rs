//! Traced functions.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};

use tapeflow::layers::{BatchNorm, Conv2D, Dense, Dropout, Embedding, LayerNorm};
use tapeflow::nn::{self, Mask, Padding};
use tapeflow::optimizers::{Adam, Optimizer, Sgd};
use tapeflow::{Function, Module, TensorSpec, custom_gradient, debugging, random};

use crate::prelude::*;

#[test]
fn there_is_one_trace_for_each_dtype_and_shape() -> Result<()> {
    let double = tf::function(|x: Tensor| Ok(x * 2));
    for (x, traces) in [(c(1), 1), (c(2), 1), (c([1, 2]), 2), (tf::constant(1), 3), (c(3), 3)] {
        assert_is(double.call(x.clone())?, x * 2);
        assert_eq!(double.trace_count(), traces);
    }
    Ok(())
}

#[test]
fn arguments_and_results_nest_and_each_structure_has_its_trace() -> Result<()> {
    let total = tf::function(
        |(list, extra, map): (Vec<Tensor>, Option<Tensor>, BTreeMap<&str, Tensor>)| {
            let sum = tf::add_n(list.iter().chain(&extra));
            Ok((
                map.into_iter().map(|(key, x)| (key, x + &sum)).collect::<BTreeMap<_, _>>(),
                (),
                [extra],
            ))
        },
    );
    let (map, (), [none]) = total.call((vec![c(1), c(2)], None, [("a", c(10))].into()))?;
    assert_is(&map["a"], 13);
    assert!(none.is_none());
    assert_is(&total.call((vec![c(1)], Some(c(2)), [("a", c(10))].into()))?.0["a"], 13);
    assert_is(&total.call((vec![c(1), c(5)], None, [("b", c(10))].into()))?.0["b"], 16);
    assert_eq!(total.trace_count(), 3);
    Ok(())
}

#[test]
fn a_signature_has_one_trace_serve_all_sizes() -> Result<()> {
    let mean = tf::function(|x: Tensor| Ok(tf::reduce_mean(x, ..)))
        .input_signature([TensorSpec::new(DType::F32, [-1])]);
    assert_is(d(|x| mean.call(x.clone()).unwrap(), &c([1, 2])), [0.5; 2]);
    assert_is(d(|x| mean.call(x.clone()).unwrap(), &c([1; 4])), [0.25; 4]);
    assert_is(mean.call(c([1, 2, 6]))?, 3);
    assert_eq!(mean.trace_count(), 1);
    assert_fails(mean.call(c([[1]])), ErrorKind::Shape, "should be f32[?]");
    assert_fails(mean.call(tf::constant([1])), ErrorKind::DType, "i32[1]");
    Ok(())
}

#[test]
fn captured_variables_are_live_and_host_values_are_frozen() -> Result<()> {
    let (w, k, host) = (v(1), Mutex::new(c(10)), AtomicI32::new(100));
    let sum = tf::function(|()| Ok(&w + &*k.lock().unwrap() + host.load(Relaxed)));
    assert_is(sum.call(())?, 111);
    w.assign(2)?;
    *k.lock().unwrap() = c(20);
    host.store(200, Relaxed);
    assert_is(sum.call(())?, 112);
    Ok(())
}

#[test]
fn variable_arguments_go_by_reference_and_may_alias() -> Result<()> {
    let f = tf::function(|(p, q): (Variable, Variable)| p.assign_add(1).map(|()| q));
    let (p, q) = (v(1), v(10));
    let first = f.call((p.clone(), q.clone()))?;
    assert_is(f.call((q.clone(), p.clone()))?, 2);
    assert_eq!(f.trace_count(), 1);
    assert_is(f.call((p.clone(), p.clone()))?, 3);
    assert_is(first, 10);

    let product =
        tf::function(|(p, q): (Variable, Variable)| tf::cond(true, || Ok(&p * &q), || Ok(c(0))));
    let outer = tf::function(|w: Variable| product.call((w.clone(), w)));
    let tape = GradientTape::persistent();
    assert_is(tape.gradient(outer.call(p.clone())?, &p)?, 6);
    assert_is(tape.gradient(product.call((q.clone(), p.clone()))?, &p)?, 11);
    Ok(())
}

#[test]
fn effects_run_in_program_order_and_unused_ops_are_dropped() -> Result<()> {
    let w = v(1);
    let f = tf::function(|index: Tensor| {
        let first = w.value();
        w.assign(2)?;
        let second = w.value();
        let third = w.add_and_fetch(3)?;
        w.assign(&w * 10)?;
        let _unused = tf::gather([1], &index, 0);
        debugging::assert(tf::less(index, 9), "too far")?;
        Ok([first, second, third])
    });
    assert_is(tf::stack(f.call(tf::constant(5))?, 0), [1, 2, 5]);
    assert_is(&w, 50);
    assert_fails(f.call(tf::constant(9)), ErrorKind::AssertionFailed, "too far");
    Ok(())
}

#[test]
fn assertions_show_what_they_found() {
    assert!(debugging::assert_near(c([1, 2]), [1.05, 2.0], 0.1, "drift").is_ok());
    assert_fails(
        debugging::assert_near(c(f32::NAN), 1, 0.1, "drift"),
        ErrorKind::AssertionFailed,
        "drift",
    );
    assert_fails(
        debugging::assert_equal([1, 2], [1, 3], "ids"),
        ErrorKind::AssertionFailed,
        "element 1 fails; [1 2]; [1 3]",
    );
    assert_fails(
        debugging::assert_all_finite(1 / c(0), "ratio"),
        ErrorKind::AssertionFailed,
        "inf",
    );
}

#[test]
fn gradients_of_every_order_pass_through_calls_and_reach_captures() -> Result<()> {
    let (w, k, x) = (v(2), c(5), c(3));
    let f = tf::function(|x: Tensor| Ok(&w * tf::pow(x, 3) * &k));
    let call = |x: &Tensor| f.call(x.clone()).unwrap();
    let tape = watching([&x, &k]);
    let y = call(&x);
    w.assign(10)?;
    assert_is(tf::stack(<[_; 3]>::from(tape.gradient(y, (&x, &w, &k))?), 0), [270, 135, 54]);
    w.assign(2)?;
    assert_is(d(|x| d(call, x), &x), 180);
    assert_is(d(|x| d(|x| d(call, x), x), &x), 60);
    Ok(())
}

#[test]
fn what_is_unconnected_eagerly_is_unconnected_through_a_call() -> Result<()> {
    let f = tf::function(|(p, q): (Tensor, Tensor)| Ok((p * 2 + tf::stop_gradient(&q), q * 3)));
    let (p, q) = (c(1), c(1));
    let tape = watching([&p, &q]);
    assert_some(
        tape.gradient(f.call((p.clone(), q.clone()))?.0, tf::or_none([&p, &q]))?,
        [Some(2), None],
    );
    assert!(try_d(|q| f.call((p.clone(), q.clone())).unwrap().0, &q).is_none());
    Ok(())
}

#[test]
fn a_training_step_traces_whole() -> Result<()> {
    let w = [v(2)];
    let sgd = Sgd::new(&w, 0.01)?;
    let step = tf::function(|()| {
        let tape = GradientTape::new();
        let loss = tf::square(&w[0]);
        sgd.apply(&tape.gradient(&loss, &w)?).map(|()| loss)
    });
    assert_is(
        tf::stack([step.call(())?, step.call(())?, w[0].value()], 0),
        [4.0, 3.8416002, 1.9208001],
    );
    sgd.set_learning_rate(0.5)?;
    assert_is(step.call(()).map(|_| &w[0])?, 0);
    Ok(())
}

#[test]
fn a_network_trains_to_the_same_bits_traced_for_any_batch_as_eagerly() -> Result<()> {
    let train = |is_traced: bool| {
        random::set_seed(4);
        let images = (Embedding::new(9, 3)?, Conv2D::new(3, 4, [2, 2])?, BatchNorm::new(4)?);
        let model = (images, LayerNorm::new(4)?, Dropout::new(0.3)?, Dense::new(4, 5)?);
        let ((embedding, conv, batch_norm), layer_norm, dropout, dense) = &model;
        let variables = model.trainable_variables();
        let adam = Adam::new(&variables, 0.01)?.global_clip_norm(1.0);
        let step = tf::function(|(tokens, labels): (Tensor, Tensor)| {
            let tape = GradientTape::new();
            let x = nn::gelu(batch_norm.call(conv.call(embedding.call(tokens)), true));
            let x = nn::max_pool2d(&x, [2, 2], [2, 2], Padding::Same)
                + nn::avg_pool2d(x, [2, 2], [2, 2], Padding::Same);
            let x = layer_norm.call(tf::reshape(&x, tf::dims![x.dim(0), -1, 4usize]));
            let x = nn::dropout(dropout.call(nn::attention(&x, &x, &x, Mask::Causal), true), 0.1);
            let loss = nn::sparse_softmax_cross_entropy_with_logits(
                labels,
                dense.call(tf::reduce_max(x, 1)),
            );
            adam.apply(&tape.gradient(tf::reduce_mean(loss, ..), &variables)?)
        })
        .input_signature([
            TensorSpec::new(DType::I32, [-1, -1, 5]),
            TensorSpec::new(DType::I32, [-1]),
        ]);
        for (batch, height) in [(3, 4), (1, 6), (3, 4), (5, 3)] {
            let batch = (
                random::uniform([batch, height, 5], 0, 9, DType::I32),
                random::uniform([batch], 0, 5, DType::I32),
            );
            if is_traced {
                step.call(batch)?
            } else {
                tf::run_functions_eagerly(|| step.call(batch))?
            }
        }
        assert_eq!(step.trace_count(), usize::from(is_traced));
        tf::concat(model.variables().iter().map(|w| tf::cast(tf::reshape(w, [-1]), DType::F64)), 0)
            .to_vec::<f64>()
    };
    assert_eq!(train(true)?, train(false)?);
    Ok(())
}

#[test]
fn a_variable_cannot_be_made_while_tracing() {
    let f = tf::function(|x: Tensor| Variable::new(x));
    assert_fails(f.call(c(1)), ErrorKind::InvalidArgument, "make it before");
}

#[test]
fn random_ops_draw_anew_and_as_they_do_eagerly() -> Result<()> {
    let pair = tf::function(|()| {
        Ok(tf::stack([(); 2].map(|()| random::uniform([], 0, 1, DType::F32)), 0))
    });
    let draws = || {
        random::set_seed(9);
        tf::concat([pair.call(())?, pair.call(())?], 0).to_vec::<f32>()
    };
    let mut traced = draws()?;
    assert_eq!((draws()?, tf::run_functions_eagerly(draws)?), (traced.clone(), traced.clone()));
    traced.sort_by(f32::total_cmp);
    traced.dedup();
    assert_eq!(traced.len(), 4);

    let generator = random::Generator::from_seed(1)?;
    let own = tf::function(|()| Ok(generator.uniform([], 0, 1, DType::F32)));
    assert_is(tf::stack([own.call(())?, own.call(())?], 0), [0.78749514, 0.26585424]);
    let stateless =
        tf::function(|seed: Tensor| Ok(random::stateless_uniform([3], seed, 0, 1, DType::F32)));
    assert_is(stateless.call(tf::constant([1, 2]))?, [0.8440604, 0.19204533, 0.9962232]);

    let dropped = tf::function(|x: Tensor| {
        let tape = watching(&x);
        let y = nn::dropout(&x, 0.5);
        Ok((tape.gradient(&y, &x)?, y))
    });
    let (gradient, y) = dropped.call(c([1; 50]))?;
    assert_is(gradient, y);
    Ok(())
}

#[test]
fn a_symbolic_tensor_cannot_be_read_or_outlive_its_trace() -> Result<()> {
    let leaked = Mutex::new(c(0));
    let f = tf::function(|x: Tensor| {
        assert!(!tf::executing_eagerly());
        assert_eq!((x.to_string().as_str(), x.dims()?), ("<symbolic f32[2]>", &[2][..]));
        assert_fails(x.to_vec::<f32>(), ErrorKind::InvalidArgument, "`cond`");
        *leaked.lock().unwrap() = x.clone();
        Ok(x)
    });
    assert_is(f.call(c([1, 2]))?, [1, 2]);
    let leaked = leaked.lock().unwrap().clone();
    assert!(tf::executing_eagerly());
    assert_fails((&leaked + 1).check(), ErrorKind::InvalidArgument, "return it from there");
    assert_fails(
        tf::function(|()| Ok(leaked.clone())).call(()),
        ErrorKind::InvalidArgument,
        "return it from there",
    );
    Ok(())
}

#[test]
fn an_error_in_a_call_names_the_line_that_made_the_op() {
    fn chain((x, index): (Tensor, Tensor)) -> Result<Tensor> {
        Ok(tf::log(tf::gather(tf::matmul(&x, &x), index, 0)))
    }
    let place = format!("{}:{}", file!(), line!() - 2);
    let f = tf::function(chain)
        .input_signature([TensorSpec::new(DType::F32, [-1, -1]), TensorSpec::new(DType::I32, [])]);
    let call = |x, index| f.call((x, tf::constant(index)));
    assert_fails(call(c([[1, 2]]), 0), ErrorKind::Shape, &place);
    assert_fails(call(c([[1]]), 3), ErrorKind::OutOfRange, &place);
    let _checking = debugging::enable_check_numerics();
    assert_fails(call(c([[0]]), 0), ErrorKind::NotFinite, &place);
}

#[test]
fn the_numerics_switch_names_a_traced_backward_op() {
    let line = line!();
    let slope = tf::function(|x: Tensor| tf::gradients(tf::sqrt(&x), &x));
    let _checking = debugging::enable_check_numerics();
    assert_fails(
        slope.call(c(0)),
        ErrorKind::NotFinite,
        &format!("gradient of Sqrt at {}:{}", file!(), line + 1),
    );
}

#[test]
fn functions_nest_but_do_not_recur() -> Result<()> {
    let square = tf::function(|x: Tensor| Ok(&x * &x));
    let outer = tf::function(|x: Tensor| {
        let shifted = tf::function(|y: Tensor| Ok(y + &x));
        shifted.call(square.call(square.call(x.clone())?)?)
    });
    assert_is(outer.call(c(2))?, 18);
    assert_is(d(|x| outer.call(x.clone()).unwrap(), &c(2)), 33);
    assert_eq!(square.trace_count(), 1);

    static ENDLESS: LazyLock<Function<Tensor, Tensor>> =
        LazyLock::new(|| tf::function(|x| ENDLESS.call(x)));
    assert_fails(ENDLESS.call(c(1)), ErrorKind::InvalidArgument, "cannot call itself");
    Ok(())
}

#[test]
fn threads_share_a_function_and_its_one_trace() {
    let cube = &tf::function(|x: Tensor| Ok(&x * &x * &x));
    let slope = |x: i32| d(|x| cube.call(x.clone()).unwrap(), &c(x));
    let slopes = std::thread::scope(|scope| {
        [1, 2, 3, 4].map(|x| scope.spawn(move || slope(x))).map(|t| t.join().unwrap())
    });
    assert_is(tf::stack(slopes, 0), [3, 12, 27, 48]);
    assert_eq!(cube.trace_count(), 1);
}

#[test]
fn a_gradient_stays_sparse_through_a_call_and_inside_one() -> Result<()> {
    let table = v([[1, 2], [3, 4], [5, 6]]);
    let rows = tf::function(|indices: Tensor| Ok(tf::gather(&table, indices, 0)));
    let inside =
        tf::function(|indices: Tensor| GradientTape::new().gradient(rows.call(indices)?, &table));
    let (tape, indices) = (GradientTape::new(), tf::constant([2, 0, 2]));
    for gradient in
        [tape.gradient(rows.call(indices.clone())?, &table)?, inside.call(indices.clone())?]
    {
        assert_is(gradient.indexed_slices()?.unwrap().indices, &indices);
    }
    Ok(())
}

#[test]
fn custom_gradients_hold_inside_a_function_to_higher_orders() -> Result<()> {
    fn steep(x: Tensor) -> Result<Tensor> {
        custom_gradient(x, |x| {
            let k = &x * &x;
            Ok((&k * &x, move |dy: Tensor| Ok(dy * 10 * &k)))
        })
    }
    /// Its gradient uses itself.
    fn exp(x: Tensor) -> Result<Tensor> {
        custom_gradient(x, |x| Ok((tf::exp(&x), move |dy: Tensor| Ok(dy * exp(x.clone())?))))
    }
    for (function, x, expected) in [(steep as fn(_) -> _, 2, 40), (exp, 0, 1)] {
        let f = tf::function(function);
        let call = |x: &Tensor| f.call(x.clone()).unwrap();
        assert_is(d(call, &c(x)), expected);
        assert_is(d(|x| d(call, x), &c(x)), expected);
        assert_is(tf::function(|x: Tensor| Ok(d(|x| d(call, x), &x))).call(c(x))?, expected);
    }

    let w = v(2);
    let careless =
        tf::function(|x: Tensor| custom_gradient(x, |x| Ok((x * &w, |dy: Tensor| Ok(dy)))));
    let tape = GradientTape::new();
    assert_fails(
        tape.gradient(careless.call(c(1))?, tf::or_none(&w)),
        ErrorKind::NoGradient,
        "not among its inputs",
    );
    Ok(())
}

#[test]
fn shapes_may_depend_on_data() -> Result<()> {
    let f = tf::function(|(x, n): (Tensor, Tensor)| {
        let tape = watching(&x);
        let y = tf::tile(tf::gather(&x, tf::range(0, &n, 1), 0), [tf::Dim::from(n)]);
        Ok((tape.gradient(tf::reduce_mean(&y, ..), &x)?, y))
    });
    let (gradient, y) = f.call((c([5, 6, 7]), tf::constant(2)))?;
    assert_is(y, [5, 6, 5, 6]);
    assert_is(gradient, [0.5, 0.5, 0.0]);
    assert_is(f.call((c([5, 6, 7]), tf::constant(1)))?.1, [5]);
    Ok(())
}

#[test]
fn a_listing_shows_each_op_with_its_operands_and_line() -> Result<()> {
    let (w, line) = (Variable::builder(c([1, 2])).name("w").build()?, line!());
    let f = tf::function(|x: Tensor| Ok(x * &w + 0.5));
    let listing = f.listing(c(1))?;
    let ops: Vec<_> = listing.lines().map(|line| line.split("  //").next().unwrap()).collect();
    let expected = [
        "(%0: f32[]) {",
        "  %1: f32[2] = ReadVariable(\"w:0\")",
        "  %2: f32[2] = Mul(%0, %1)",
        "  %3: f32[2] = Add(%2, 0.5)",
        "  return %3",
        "}",
    ];
    assert_eq!(ops, expected);
    assert_eq!(listing.matches(&format!("{}:{}", file!(), line + 1)).count(), 3, "{listing}");
    Ok(())
}
