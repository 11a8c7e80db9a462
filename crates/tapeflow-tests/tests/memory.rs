//! What stays in memory. The allocator counts for the whole process, so these tests take turns.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use peak_alloc::PeakAlloc;
use tapeflow::layers::{Conv2D, Dense, Dropout, Embedding, KeyValueCache};
use tapeflow::layers::{Layer, Mode, MultiHeadAttention};
use tapeflow::nn::{self, Mask};
use tapeflow::optimizers::{Adam, Optimizer, Sgd};
use tapeflow::saved_model::SavedModel;
use tapeflow::{self as tf, DType, GradientTape, Module, Result, Tensor, Variable};

#[global_allocator]
static ALLOCATOR: PeakAlloc = PeakAlloc;

const MB: usize = 1 << 20;

/// Waits for this test's turn. That lasts as long as its thread, so that what the test frees as it
/// ends does not count for the next.
fn take_turn() {
    static TURNS: Mutex<()> = Mutex::new(());
    thread_local! {
        static TURN: MutexGuard<'static, ()> = TURNS.lock().unwrap_or_else(PoisonError::into_inner);
    }
    TURN.with(|_| ());
}

/// How far memory rises while `work` runs on what `prepare` made.
fn growth<T>(
    prepare: impl FnOnce() -> Result<T> + Send,
    work: impl FnOnce(&T) -> Result<()> + Send,
) -> usize {
    take_turn();
    let measure = || {
        tf::config::release_cached_memory();
        let prepared = prepare().unwrap();
        ALLOCATOR.reset_peak_usage();
        let before = ALLOCATOR.current_usage();
        work(&prepared).unwrap();
        ALLOCATOR.peak_usage().saturating_sub(before)
    };
    // A thread frees its scratch space as it ends, which must not count for the next measure.
    std::thread::scope(|scope| scope.spawn(measure).join().unwrap())
}

fn megabyte() -> Result<Variable> {
    Variable::new(tf::ones([MB / 4], DType::F32))
}

#[test]
fn memory_is_flat_over_two_thousand_training_steps() {
    let prepare = || {
        let model = (
            Embedding::new(50, 4)?,
            Conv2D::new(4, 8, [3, 3])?,
            Dropout::new(0.1)?,
            Dense::new(128, 10)?,
        );
        let variables = model.trainable_variables();
        let adam = Adam::new(&variables, 1e-3)?;
        let step = move || {
            let tokens = tf::random::uniform([16, 6, 6], 0, 50, DType::I32);
            let tape = GradientTape::new();
            let maps = model.2.call(tf::nn::relu(model.1.call(model.0.call(tokens))), true);
            let loss = tf::nn::sparse_softmax_cross_entropy_with_logits(
                [3; 16],
                model.3.call(tf::reshape(maps, [16, -1])),
            );
            adam.apply(&tape.gradient(loss, &variables)?)
        };
        (0..20).try_for_each(|_| step()).map(|()| step)
    };
    // Room for one step's records; a leak of 32 bytes a step would not fit.
    assert!(growth(prepare, |step| (0..2000).try_for_each(|_| step())) < 64_000);
}

#[test]
fn a_kept_loss_keeps_nothing_of_its_tape() {
    for differentiate in [false, true] {
        let grown = growth(megabyte, |w| {
            let step = |_| {
                let tape = GradientTape::new();
                let loss = tf::reduce_sum(tf::tanh(w * 2), ..);
                if differentiate {
                    w.assign_sub(tape.gradient(&loss, w)?)?;
                }
                Ok(loss)
            };
            (0..500).map(step).collect::<Result<Vec<Tensor>>>().map(drop)
        });
        assert!(grown < 5 * MB, "{grown}");
    }
}

#[test]
fn ops_without_a_tape_and_dropped_variables_leave_nothing() {
    assert!(growth(megabyte, |w| (0..500).fold(w.value(), |x, _| x * w).check()) < 2 * MB);
    assert!(growth(|| Ok(()), |()| (0..200).try_for_each(|_| megabyte().map(drop))) < 2 * MB);
}

#[test]
fn a_tape_keeps_only_what_the_rules_need() {
    let grown = growth(megabyte, |w| {
        let tape = GradientTape::new();
        let y = (0..500).fold(w.value(), |x, _| (x + w) * 0.5);
        tape.gradient(y, w).map(drop)
    });
    assert!(grown < 6 * MB, "{grown}");
}

#[test]
fn what_a_tape_needs_is_kept_until_it_is_reset() {
    let grown = growth(megabyte, |w| {
        let tape = GradientTape::new();
        for _ in 0..30 {
            (0..10).try_for_each(|_| tf::tanh(w).check())?;
            tape.reset();
        }
        Ok(())
    });
    assert!((10 * MB..12 * MB).contains(&grown), "{grown}");
}

#[test]
fn updates_are_in_place_and_a_sparse_step_never_builds_the_dense_gradient() {
    let prepare = || {
        let table = [Variable::new(tf::ones([1 << 18, 4], DType::F32))?];
        Ok((
            Sgd::new(&table, 0.1)?.clip_norm(1.0),
            Adam::new(&table, 0.1)?,
            tf::ones_like(&table[0]),
            table,
        ))
    };
    let grown = growth(prepare, |(sgd, adam, dense, table)| {
        let tape = GradientTape::new();
        let rows = tf::gather(&table[0], [5, 7, 5], 0) + tf::gather(&table[0], [9], 0);
        sgd.apply(&tape.gradient(rows, table)?)?;
        adam.apply(std::slice::from_ref(dense))?;
        table[0].assign_add(dense)?;
        table[0].scatter_add([1], 1)?;
        table[0].assign_slice(tf::s![2], 0)
    });
    assert!(grown < MB, "{grown}");
}

#[test]
fn functions_and_their_variables_leave_nothing() {
    let use_once = |_| {
        let w = megabyte()?;
        tf::function(|x: Tensor| tf::cond(true, || Ok(&x * &w), || Ok(-&w)))
            .call(tf::constant(2f32))
            .map(drop)
    };
    assert!(growth(|| Ok(()), |()| (0..200).try_for_each(use_once)) < 4 * MB);
}

#[test]
fn ever_new_shapes_do_not_grow_memory_without_bound() {
    let body = |x: Tensor| Ok((0..20).fold(x, |x, _| tf::sin(x)));
    for has_signature in [false, true] {
        let call = |f: &tf::Function<Tensor, Tensor>, len: usize| {
            f.call(tf::zeros([len % 40, len / 40], DType::F32)).map(drop)
        };
        let prepare = || {
            let f = tf::function(body);
            let f = if has_signature {
                f.input_signature([tf::TensorSpec::new(DType::F32, [-1, -1])])
            } else {
                f
            };
            (1000..1200).try_for_each(|len| call(&f, len)).map(|()| f)
        };
        // Each shape costs several kilobytes for as long as it is kept.
        let grown = growth(prepare, |f| (0..1000).try_for_each(|len| call(f, len)));
        assert!(grown < MB / 4, "{grown}");
    }
}

#[test]
fn a_traced_function_frees_each_buffer_after_its_last_use() {
    let grown = growth(megabyte, |w| {
        tf::function(|x: Tensor| Ok((0..50).fold(x, |x, _| tf::reverse(&x, 0) + x)))
            .call(w.value())
            .map(drop)
    });
    assert!(grown < 4 * MB, "{grown}");
}

#[test]
fn a_loops_second_derivative_takes_memory_linear_in_its_length() {
    let curvature = |steps: usize| {
        let f = tf::function(|xs: Tensor| {
            let tape = GradientTape::persistent();
            tape.watch(&xs);
            let states =
                tf::scan(|h, x| Ok(tf::sin(h + x)), xs.clone(), tf::zeros([256], DType::F32))?;
            tape.gradient(tf::square(tape.gradient(states, &xs)?), &xs)
        });
        growth(|| Ok(tf::ones([steps, 256], DType::F32)), |xs| f.call(xs.clone()).map(drop))
    };
    let (short, long) = (curvature(256), curvature(1024));
    assert!(long < 5 * short, "{short} and {long}");
}

#[test]
fn forward_mode_takes_memory_that_does_not_grow_with_the_length() {
    let step = |y: Tensor, w: &Variable| tf::sin(y * w);
    let looped = |steps: usize, w: &Variable| {
        let advance = |(i, y): (Tensor, Tensor)| Ok((i + 1, step(y, w)));
        Ok(tf::while_loop((tf::constant(0), w.value()), |(i, _)| Ok(tf::less(i, steps)), advance)?
            .1)
    };
    let tangent = |w: &Variable, compute: &dyn Fn() -> Result<Tensor>| {
        tf::ForwardAccumulator::new(w, tf::ones_like(w))?.jvp(compute()?)
    };
    type Way<'a> = &'a (dyn Fn(usize, &Variable) -> Result<Tensor> + Sync);
    let ways: [Way; 4] = [
        &|steps, w| tangent(w, &|| looped(steps, w)),
        &|steps, w| tf::function(|()| tangent(w, &|| looped(steps, w))).call(()),
        &|steps, w| tangent(w, &|| tf::function(|()| looped(steps, w)).call(())),
        &|steps, w| {
            let call = tf::function(|y| Ok(step(y, w)));
            tangent(w, &|| (0..steps).try_fold(w.value(), |y, _| call.call(y)))
        },
    ];
    for (index, way) in ways.into_iter().enumerate() {
        let prepare = || Variable::new(tf::ones([1024], DType::F32));
        let [short, long] = [50, 2000].map(|steps| growth(prepare, |w| way(steps, w).map(drop)));
        assert!(long < short + short / 4, "way {index}: {short} and {long}");
    }
}

#[test]
fn a_map_holds_the_values_of_only_some_rows_at_a_time() {
    let wide = |x: Tensor| Ok(tf::reduce_max(tf::cumsum(tf::fill([MB / 4], x), 0), ..));
    let grown = growth(
        || Ok(tf::ones([300], DType::F32)),
        |x| tf::vectorized_map(wide, x.clone()).map(drop),
    );
    assert!(grown < 40 * MB, "{} MB", grown / MB);
}

#[test]
fn recomputation_takes_under_a_third_of_the_memory() {
    let block = |x: Tensor| Ok((0..10).fold(x, |x, _| tf::tanh(x)));
    let gradient = |x: Tensor, recomputes: bool| {
        let tape = GradientTape::new();
        tape.watch(&x);
        let y = (0..10).try_fold(x.clone(), |x, _| {
            if recomputes { tf::recompute_grad(x, block) } else { block(x) }
        })?;
        tape.gradient(y, &x)
    };
    for is_traced in [false, true] {
        let [plain, recomputed] = [false, true].map(|recomputes| {
            let f = tf::function(|x| gradient(x, recomputes));
            growth(megabyte, |w| {
                if is_traced { f.call(w.value()) } else { gradient(w.value(), recomputes) }
                    .map(drop)
            })
        });
        assert!(3 * recomputed < plain, "{recomputed} against {plain}");
    }
}

#[test]
fn recomputing_in_a_traced_step_takes_no_more_memory_than_not_recomputing() {
    let [plain, recomputed] = [false, true].map(|recomputes| {
        let prepare =
            || Ok((tf::fill([16384, 64], 0.5f32), Variable::new(tf::eye(64, DType::F32))?));
        growth(prepare, |(x, w)| {
            let block = |x: Tensor| Ok((0..8).fold(x, |x, _| tf::tanh(tf::matmul(x, w))));
            let step = tf::function(|mut x: Tensor| {
                let tape = GradientTape::new();
                for _ in 0..8 {
                    x = if recomputes { tf::recompute_grad(x, block)? } else { block(x)? };
                }
                tape.gradient(&x, w)
            });
            step.call(x.clone()).map(drop)
        })
    });
    assert!(recomputed <= plain + plain / 4, "{recomputed} against {plain}");
}

#[test]
fn asking_a_stopped_tape_about_a_loop_again_takes_no_more_memory() {
    let f = tf::function(|x: Tensor| {
        let start = (tf::constant(0), x);
        tf::while_loop(start, |(i, _)| Ok(tf::less(i, 5)), |(i, y)| Ok((i + 1, tf::sin(y))))
    });
    let prepare = || {
        let (w, tape) = (megabyte()?, GradientTape::persistent());
        let (_, y) = f.call(w.value())?;
        tape.stop();
        Ok((w, tape, y))
    };
    let grown =
        growth(prepare, |(w, tape, y)| (0..10).try_for_each(|_| tape.gradient(y, w).map(drop)));
    assert!(grown < 5 * MB, "{grown}");
}

/// How far memory rises for `attend` and its gradient on a padded sequence: eagerly, in a trace
/// that knows no size, and with that trace replayed under a tape.
fn growth_of_attention(
    steps: usize,
    attend: impl Fn(Tensor, Tensor) -> Tensor + Sync,
) -> [usize; 3] {
    type Padded = (Tensor, Tensor);
    let specs = [(DType::F32, vec![-1; 3]), (DType::Bool, vec![-1; 2])];
    let specs = specs.map(|(dtype, shape)| tf::TensorSpec::new(dtype, shape));
    let forward = |(x, is_real): Padded| Ok(attend(x, is_real));
    let slope = |given: Padded, forward: &dyn Fn(Padded) -> Result<Tensor>| {
        let tape = GradientTape::new();
        tape.watch(&given.0);
        tape.gradient(forward(given.clone())?, &given.0)
    };
    let traced = tf::function(|given| slope(given, &forward)).input_signature(specs.clone());
    let inner = tf::function(forward).input_signature(specs);
    let ways: [&(dyn Fn(Padded) -> Result<Tensor> + Sync); 3] =
        [&|given| slope(given, &forward), &|given| traced.call(given), &|given| {
            slope(given, &|given| inner.call(given))
        }];
    let prepare = || {
        let is_real = tf::less(tf::expand_dims(tf::range(0, steps, 1), 0), steps - 9);
        Ok((tf::ones([1, steps, 4], DType::F32), is_real))
    };
    ways.map(|way| growth(prepare, |given| way(given.clone()).map(drop)))
}

#[test]
fn padded_attention_holds_nothing_for_each_pair_of_steps() {
    const STEPS: usize = 1536;
    // This is one byte for each pair, and one head's weights would take four.
    let is_linear =
        |grown: [usize; 3]| assert!(grown.iter().all(|&own| own < STEPS * STEPS), "{grown:?}");
    for mask in [Mask::Keep, Mask::CausalKeep, Mask::CausalAtEndKeep] {
        is_linear(growth_of_attention(STEPS, |x, is_real| {
            nn::attention(&x, &x, &x, mask(tf::expand_dims(is_real, 1)))
        }));
    }
    take_turn();
    let layer = MultiHeadAttention::builder(4, 1, 4).causal(true).build().unwrap();
    is_linear(growth_of_attention(STEPS, |x, is_real| {
        layer.forward_masked(x, Some(is_real), Mode::Training).0
    }));
}

#[test]
fn a_step_of_generation_copies_no_part_of_its_cache() {
    for is_traced in [false, true] {
        let prepare = || {
            let cache = KeyValueCache::new([2, 8, 1024, 64], DType::F32)?;
            let prompt = tf::ones([2, 8, 100, 64], DType::F32);
            cache.attend(&prompt, &prompt, &prompt, None).check()?;
            tf::config::release_cached_memory();
            Ok(cache)
        };
        let grown = growth(prepare, |cache| {
            let eager = |x: Tensor| Ok(cache.attend(tf::tile(&x, [1, 2, 1, 1]), &x, &x, None));
            let (traced, x) = (tf::function(eager), tf::ones([2, 8, 1, 64], DType::F32));
            let step =
                |_| if is_traced { traced.call(x.clone()) } else { eager(x.clone()) }?.check();
            (0..200).try_for_each(step)
        });
        // The keys alone take 4 MB. A program for each position would not fit either.
        assert!(grown < MB, "{grown}");
    }
}

#[test]
fn a_model_is_opened_in_little_more_than_its_weights() {
    let prepare = || {
        let (folder, weights) =
            (tempfile::tempdir().unwrap(), [(); 16].map(|()| megabyte().unwrap()));
        tf::saved_model::Exporter::new(&weights).save(&folder).map(|()| folder)
    };
    let forget_buffers = |folder| Ok((tf::config::release_cached_memory(), folder));
    let rise = growth(
        || prepare().and_then(forget_buffers),
        |(_, folder)| tf::saved_model::SavedModel::load(folder).map(drop),
    );
    assert!((16 * MB..20 * MB).contains(&rise), "{rise}");
}

#[test]
fn a_model_that_is_run_repeatedly_holds_little_more_than_its_weights() -> Result<()> {
    take_turn();
    tf::config::release_cached_memory();
    let weights = [(); 32].map(|()| Variable::new(tf::fill([512, 512], 1e-3f32)).unwrap());
    let model = tf::function(|x: Tensor| Ok(weights.iter().fold(x, tf::matmul)));
    let loaded = ALLOCATOR.current_usage();
    let held = || ALLOCATOR.current_usage().saturating_sub(loaded);
    (0..4).try_for_each(|_| model.call(tf::ones([16, 512], DType::F32))?.check())?;
    assert!((2 * MB..32 * MB * 3 / 10).contains(&held()), "{}", held());
    tf::config::release_cached_memory();
    assert!(held() < MB, "{}", held());
    Ok(())
}

#[test]
fn compiling_a_long_function_does_not_keep_every_step_alive() {
    let input = |step: usize| tf::cumsum(tf::fill([MB / 64, 16], step as f32), 0);
    let ones = |cols: usize| tf::ones([16, cols], DType::F32);
    let driven_steps = || {
        let mut means = Vec::new();
        let last = (1..100).fold(input(0), |h, step| {
            means.push(tf::reduce_mean(&h, ..));
            tf::matmul(h, ones(16) / 16) + input(step)
        });
        tf::add_n(means) + last
    };
    let late_sum = || {
        let term = |step| tf::matmul(input(step), ones(1));
        (0..100).map(term).collect::<Vec<_>>().into_iter().reduce(|sum, term| sum + term).unwrap()
    };
    for program in [&driven_steps as &(dyn Fn() -> Tensor + Sync), &late_sum] {
        let bytes = growth(|| Ok(tf::function(|()| Ok(program()))), |f| f.call(()).map(drop));
        assert!(bytes < 60 * MB, "{} MB for 100 steps of one", bytes / MB);
    }
}

/// How far memory rises while eight threads call a loaded model, and a ninth trains it for as long
/// as `goes_on` holds of its count of steps.
fn growth_while_shared(goes_on: impl Fn(usize) -> bool + Send) -> usize {
    take_turn();
    let model = SavedModel::load(tapeflow_tests::fixture("module")).unwrap();
    let (signature, weights) = (model.signature("recurrent").unwrap(), model.trainable_variables());
    let (sgd, is_done) = (Sgd::new(&weights, 1e-6).unwrap(), AtomicBool::new(false));
    let call = |rows: usize| signature.call([("x", tf::fill([rows, 4096], 0.1f32))])?.remove("y");
    let train = || {
        let tape = GradientTape::new();
        sgd.apply(&tape.gradient(tf::reduce_mean(tf::square(call(3)?), ..), &weights)?)
    };
    let serve = |rows| {
        while !is_done.load(Ordering::Relaxed) {
            // The columns are alike, unless the weight changed under an op.
            let y = call(rows).unwrap();
            tf::debugging::assert_equal(&y, y.slice(tf::s![.., ..1]), "a torn read").unwrap();
        }
    };
    let is_done = &is_done;
    growth(
        || (2..10).try_for_each(|rows| call(rows).map(drop)).and_then(|()| train()),
        move |()| {
            std::thread::scope(|scope| {
                let callers: Vec<_> =
                    (2..10).map(|rows| scope.spawn(move || serve(rows))).collect();
                let trained = (0..).take_while(|&steps| goes_on(steps)).try_for_each(|_| train());
                is_done.store(true, Ordering::Relaxed);
                callers.into_iter().for_each(|caller| caller.join().unwrap());
                trained
            })
        },
    )
}

#[test]
fn a_model_is_called_by_eight_threads_while_a_ninth_trains_it() {
    let grown = growth_while_shared(|steps| steps < 100);
    assert!(grown < 8 * MB, "{grown}");
}

#[test]
#[ignore = "takes a minute"]
fn a_model_that_is_shared_for_a_minute_takes_no_more_memory() {
    let start = std::time::Instant::now();
    let grown = growth_while_shared(|_| start.elapsed().as_secs() < 60);
    println!("memory rose by {grown} bytes");
    assert!(grown < 8 * MB, "{grown}");
}

#[test]
fn a_vector_that_became_a_tensor_keeps_no_spare_capacity_and_is_not_cached() {
    take_turn();
    let before = ALLOCATOR.current_usage();
    let held = || ALLOCATOR.current_usage().saturating_sub(before);
    let mut values = Vec::with_capacity(4 * MB);
    values.resize(MB, 1.0f32);
    let x = tf::constant(values);
    assert!((3 * MB..5 * MB).contains(&held()), "{}", held());
    drop(x);
    assert!(held() < MB, "{}", held());
}

/// `count` strings that no other `round` has.
fn fresh_words(round: usize, count: usize) -> Result<Tensor> {
    Tensor::from_vec((0..count).map(|place| format!("word {place} of {round}")).collect(), [count])
}

#[test]
fn memory_does_not_grow_with_the_strings_that_have_been_seen() {
    let prepare = || {
        let model = SavedModel::load(tapeflow_tests::fixture("parsers"))?;
        let (vocabulary, latest) =
            (tf::lookup::StaticVocabularyTable::new(["of"], 5)?, Variable::new(["", "", ""])?);
        let serve = move |round| {
            let words = fresh_words(round, 20)?;
            for name in ["shout", "count", "forget"] {
                model.signature(name)?.call([("x", &words)])?;
            }
            latest.scatter_update([round % 3], words.slice(tf::s![..1]))?;
            vocabulary.lookup(tf::strings::split(words, "").values()).check()
        };
        (0..20).try_for_each(&serve).map(|()| serve)
    };
    // Keeping those strings would take over 600 kB.
    assert!(growth(prepare, |serve| (20..2000).try_for_each(serve)) < 32_000);
}

#[test]
fn a_loop_over_ten_times_the_strings_takes_at_most_twelve_times_the_memory() {
    let peak = |count| {
        let prepare = || {
            let model = SavedModel::load(tapeflow_tests::fixture("parsers"))?;
            Ok((model, fresh_words(0, count)?))
        };
        growth(prepare, |(model, words)| model.signature("shout")?.call([("x", words)]).map(drop))
    };
    assert!(peak(40_000) <= 12 * peak(4_000));
}
