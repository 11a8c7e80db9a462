//! One job of three ranks, each of which checks what it gets.

use std::path::Path;

use tapeflow::data::Dataset;
use tapeflow::distribute::{Reduction, Strategy};
use tapeflow::layers::{BatchNorm, Dropout};
use tapeflow::metrics::{Accumulator, MeanAbsoluteError};
use tapeflow::optimizers::{Optimizer, Sgd};
use tapeflow::saved_model::{Exporter, SavedModel};
use tapeflow::{Aggregation, Checkpoint, CheckpointReader, Module, Synchronization, TensorSpec};
use tapeflow_tests::{listing, scratch};

use crate::prelude::*;

#[test]
fn each_gives_what_its_formula_does() {
    crate::succeeds(3, "collectives", scratch().path());
}

pub(crate) fn all(strategy: Strategy, folder: &Path) -> Result<()> {
    assert_eq!(strategy.size(), 3);
    assert_eq!(
        tf::config::num_threads(),
        (std::thread::available_parallelism().unwrap().get() / 3).max(1)
    );
    reducing_and_gathering(strategy)?;
    averaging(strategy)?;
    assigning(strategy)?;
    saving(strategy, folder)?;
    borrowing(strategy)?;
    measuring(strategy)?;
    streaming(strategy)
}

fn measuring(strategy: Strategy) -> Result<()> {
    let mut error = Accumulator::new(MeanAbsoluteError::new());
    // Rank 0 has only a borrowed row of the short batch, and so at first no sums at all.
    for (batch, mean) in [(c([1, 5]), 3.0), (c([2, 4, 8, 10]), 5.0), (c([12]), 6.0)] {
        let (part, _) = strategy.split(&batch)?;
        error.update(tf::zeros_like(&part), part)?;
        assert_eq!(error.result()?, mean);
    }
    Ok(())
}

fn reducing_and_gathering(strategy: Strategy) -> Result<()> {
    let rank = strategy.rank();
    for dtype in [DType::U8, DType::I64, DType::F16, DType::F64, DType::Complex64] {
        let sum = strategy.all_reduce(tf::cast([rank, 1], dtype), Reduction::Sum);
        assert_eq!(sum.dtype(), dtype);
        assert_is(sum, [3, 3]);
    }
    assert_is(
        strategy.all_reduce(tf::zeros([0], DType::F32), Reduction::Mean),
        tf::zeros([0], DType::F32),
    );
    assert_fails(strategy.all_reduce(1, Reduction::Mean).check(), ErrorKind::DType, "i32");

    // Rank r has r rows of the value r, and the target of each is (r + 1) Σ i yᵢ² + mean(Σ x).
    let measure = |x: Tensor| {
        let tape = watching(&x);
        let (y, mean) =
            (strategy.all_gather(&x), strategy.all_reduce(tf::reduce_sum(&x, ..), Reduction::Mean));
        let target = tf::reduce_sum(tf::square(&y) * [[1], [2], [3]], ..) * (rank + 1) + &mean;
        Ok((y, mean, tape.gradient(target, &x)?))
    };
    let x = tf::fill([rank, 1], rank as f32);
    let any_size = tf::function(measure).input_signature([TensorSpec::new(DType::F32, [-1, 1])]);
    for (y, mean, slope) in
        [measure(x.clone())?, tf::function(measure).call(x.clone())?, any_size.call(x)?]
    {
        assert_is(y, [[1], [2], [2]]);
        assert_is(mean, 5.0 / 3.0);
        assert_is(slope, c([[13], [49], [73]]).slice(s![[0..0, 0..1, 1..3][rank].clone()]));
    }
    let elsewhere = std::thread::spawn(move || strategy.all_reduce(1, Reduction::Sum).check());
    assert_fails(elsewhere.join().unwrap(), ErrorKind::InvalidArgument, "on the thread");
    Ok(())
}

fn averaging(strategy: Strategy) -> Result<()> {
    let (rank, table) = (strategy.rank(), Variable::new(tf::zeros([1 << 20, 1], DType::F32))?);
    let tape = GradientTape::new();
    let rows = tape.gradient(tf::gather(&table, [rank, 5, 5], 0), &table)?;
    let own = c([f64::NAN, 3.0, 6.0][rank]);
    let tape = watching(&own);
    let (mean, none, sparse) = strategy.weighted_mean((&own, None::<Tensor>, &rows), rank)?;
    assert_is(&mean, 5);
    assert_is(tape.gradient(&mean, &own)?, rank);
    assert!(none.is_none());
    assert_eq!(sparse.indexed_slices()?.unwrap().indices.to_vec::<i64>()?, [1, 5, 2, 5]);
    let expected = c([[0], [1], [2], [0], [0], [6]]) / 3;
    assert_is(sparse.slice(s![..6]), &expected);
    let mixed = if rank == 1 { &rows * 1 } else { rows };
    assert_is(strategy.weighted_mean(mixed, rank)?.slice(s![..6]), expected);
    assert_fails(strategy.weighted_mean(c(1), 0), ErrorKind::InvalidArgument, "must be positive");

    let weights = [v(rank as f64 + 10.0)];
    let boxed: Box<dyn Optimizer> = Box::new(strategy.optimizer(&(), Sgd::new(&weights, 1.0)?)?);
    boxed.apply(&[c(rank)])?;
    assert_is(&weights[0], 9);

    let dropout = Dropout::new(0.5)?;
    strategy.broadcast(&dropout)?;
    let masks = strategy.all_gather(dropout.call(tf::ones([1, 64], DType::F32), true));
    assert_ne!(masks.slice(s![0]).to_vec::<f32>()?, masks.slice(s![1]).to_vec::<f32>()?);
    dropout.call(tf::ones([rank], DType::F32), true).check()?;
    let states = strategy.all_gather(tf::expand_dims(&dropout.variables()[0], 0));
    tf::debugging::assert_equal(&states, states.slice(s![0]), "the state that is saved")?;
    assert!(
        (0..3).map_parallel(|_| Strategy::current()).prefetch(1).all(|found| found == strategy)
    );
    Ok(())
}

fn assigning(strategy: Strategy) -> Result<()> {
    let own = c(strategy.rank() + 1);
    let cases = [
        (Aggregation::Sum, 6),
        (Aggregation::Mean, 2),
        (Aggregation::OnlyFirstReplica, 1),
        (Aggregation::None, strategy.rank() + 1),
    ];
    for (how, expected) in cases {
        let [shared, local] = [Synchronization::OnWrite, Synchronization::OnRead].map(|when| {
            Variable::builder(0f32).synchronization(when).aggregation(how).build().unwrap()
        });
        let add = tf::function(|x: Tensor| shared.assign_add(&x).and(local.assign_add(x)));
        strategy.alone(|| add.call(c(0)))?;
        shared.assign(&own).and(local.assign(&own)).and(add.call(own.clone()))?;
        assert_is(&shared, 2 * expected);
        assert_is(&local, &own * 2);
        assert_is(strategy.read(&local), 2 * expected);
        assert_eq!(shared.assign_slice(s![tf::NewAxis], 0).is_ok(), how == Aggregation::None);
    }
    let word = Variable::new(["first", "b", ""][strategy.rank()])?;
    strategy.broadcast(&word)?;
    assert_eq!(word.value().scalar::<String>()?, "first");
    Ok(())
}

fn saving(strategy: Strategy, folder: &Path) -> Result<()> {
    let (rank, norm) = (strategy.rank(), BatchNorm::builder(1).momentum(0.0).build()?);
    let count = Variable::builder(0)
        .synchronization(Synchronization::OnRead)
        .aggregation(Aggregation::Sum)
        .build()?;
    norm.call(c([[0], [2 * rank]]), true).check().and(count.assign_add(rank + 4))?;
    let state = (norm, count);
    let prefix = Checkpoint::of(&state).save(folder.join("ckpt"))?;
    let saved =
        |key| CheckpointReader::open(&prefix)?.tensor(&format!("{key}/.ATTRIBUTES/VARIABLE_VALUE"));
    assert_is(saved("0/moving_mean")?, [1]);
    assert_is(saved("0/moving_variance")?, [5.0 / 3.0]);
    assert_is(saved("1")?, 15);

    Checkpoint::of(&state)
        .restore(&prefix)
        .and(Exporter::new(&state).save(folder.join("model")))?;
    let model = SavedModel::load(folder.join("model"))?;
    assert_is(state.0.moving_mean(), [1]);
    assert_is(strategy.read(&model.variables()[4]), 15);

    tf::summary::Writer::new(folder.join("logs"))?.scalar("a", 1, 0)?;
    assert_fails(
        model.save(folder.join("ckpt-1.index/inside")),
        ErrorKind::InvalidArgument,
        "is not a folder",
    );
    assert_eq!(listing(folder.join("logs")).len(), 1);
    Ok(())
}

/// The rows are 10 and 20, for three ranks.
fn borrowing(strategy: Strategy) -> Result<()> {
    use Aggregation::{Mean, Sum};
    use Synchronization::{OnRead, OnWrite};
    let metric = |when, how| Variable::builder(0f32).synchronization(when).aggregation(how).build();
    for is_traced in [false, true] {
        let norm = BatchNorm::builder(1).momentum(0.0).build()?;
        let metrics = [(OnRead, Sum), (OnWrite, Sum), (OnRead, Mean), (OnWrite, Mean)];
        let [local_sum, sum, local_mean, mean] =
            metrics.map(|(when, how)| metric(when, how).unwrap());
        let step = |batch: Tensor| {
            let (x, rows) = strategy.split(batch)?;
            let total = tf::reduce_sum(&x, ..);
            norm.call(x, true).check()?;
            local_mean.assign(&total).and(mean.assign(&total))?;
            strategy.weighted_mean(&total, rows)?;
            local_sum.assign_add(&total).and(sum.assign_add(&total))
        };
        let traced = tf::function(step).input_signature([TensorSpec::new(DType::F32, [-1, 1])]);
        let step = |batch| if is_traced { traced.call(batch) } else { step(batch) };
        let read =
            || tf::stack([&local_sum, &sum, &local_mean, &mean].map(|x| strategy.read(x)), 0);

        step(c([[10], [20]]))?;
        assert_is(read(), [30, 30, 15, 15]);
        assert_is(strategy.read(norm.moving_mean()), [15]);

        // After a read, every rank counts again.
        local_sum.assign_add(1)?;
        assert_is(strategy.read(&local_sum), 33);

        // A reset reaches a rank that had no rows, and so does the next batch.
        step(c([[10], [20]]))?;
        local_sum.assign(0).and(sum.assign(0)).and(local_mean.assign(7))?;
        assert_is(read(), [0, 0, 7, 15]);
        step(c([[10]])).and(step(c([[1], [2], [6]])))?;
        assert_is(read(), [19, 19, 3, 3]);
    }

    let total = metric(OnRead, Sum)?;
    for batch in strategy.in_step((0..14).map(c).shard(strategy).batch(2)) {
        total.assign_add(tf::reduce_sum(batch?.0, ..))?;
    }
    total.assign_add(100)?;
    assert_is(strategy.read(&total), 91 + 300);
    Ok(())
}

fn streaming(strategy: Strategy) -> Result<()> {
    let mut means = Vec::new();
    for batch in strategy.in_step((0..14).map(c).shard(strategy).batch(2)) {
        let (x, rows) = batch?;
        means.push(strategy.weighted_mean(tf::reduce_mean(x, ..), rows)?);
    }
    assert_is(tf::stack(means, 0), [2.5, 8.5, 12.5]);
    let too_few = strategy.in_step((0..2).map(c).shard(strategy).batch(2)).next().unwrap();
    assert_fails(too_few, ErrorKind::InvalidArgument, "rank 2 has no batch");
    Ok(())
}
