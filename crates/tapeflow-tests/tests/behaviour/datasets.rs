use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tapeflow::data::Dataset;

use crate::prelude::*;

#[test]
fn a_shuffle_is_a_permutation_that_its_seed_decides() {
    let order = |size, seed| (0..100).shuffle(size, seed).collect::<Vec<usize>>();
    let mut sorted = order(10, 1);
    sorted.sort_unstable();
    assert!(sorted.into_iter().eq(0..100));
    assert_eq!(order(10, 1), order(10, 1));
    assert_ne!(order(10, 1), order(10, 2));
    assert!(order(10, 1).iter().enumerate().all(|(place, &item)| item < place + 10));
    assert!(order(1, 1).into_iter().eq(0..100));
}

#[test]
fn a_buffer_that_holds_everything_gives_every_order_alike() {
    let mut counts = std::collections::BTreeMap::new();
    for seed in 0..6000 {
        *counts.entry((0..3).shuffle(usize::MAX, seed).collect::<Vec<_>>()).or_insert(0) += 1;
    }
    // A count's deviation is 29.
    assert!(
        counts.len() == 6 && counts.values().all(|count| (880..1120).contains(count)),
        "{counts:?}"
    );
}

#[test]
fn batches_keep_the_structure_and_the_remainder() -> Result<()> {
    let pairs = || (0..5).map(|i| (c([i, -i]), tf::constant(i)));
    let batches = pairs().batch(2).collect::<Result<Vec<_>>>()?;
    assert_eq!(batches.len(), 3);
    assert_is(&batches[1].0, [[2, -2], [3, -3]]);
    assert_is(&batches[2].1, [4]);
    assert_eq!(pairs().batch(2).drop_remainder(true).count(), 2);
    Ok(())
}

#[test]
fn a_bad_item_is_reported_and_loses_no_other() {
    let items =
        [c([1]), c([1, 2]), tf::constant([1]), c([1]) + c([[1, 2], [3, 4]]).slice(s![9]), c([2])];
    let mut batches = items.into_iter().batch(2);
    assert_fails(batches.next().unwrap(), ErrorKind::Shape, "pad them alike");
    assert_fails(batches.next().unwrap(), ErrorKind::DType, "i32[1]");
    assert!(batches.next().unwrap().is_err());
    assert_is(batches.next().unwrap().unwrap(), [[1], [2]]);
    assert_fails(
        [c(1)].into_iter().batch(0).next().unwrap(),
        ErrorKind::InvalidArgument,
        "at least one",
    );
}

#[test]
fn threads_keep_the_order_and_the_random_numbers() {
    let draws = || {
        tf::random::set_seed(3);
        let draw =
            |i| (i, tf::random::uniform([], 0, 1 << 30, DType::I32).scalar::<i32>().unwrap());
        (0..200).map_parallel(draw).prefetch(4).collect::<Vec<_>>()
    };
    let first = draws();
    assert!(first.iter().map(|&(i, _)| i).eq(0..200));
    assert!(first.windows(2).all(|pair| pair[0].1 != pair[1].1));
    assert_eq!(first, draws());
}

#[test]
fn an_endless_source_is_read_only_a_little_ahead() {
    let read = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&read);
    let source = std::iter::repeat_with(move || counter.fetch_add(1, Ordering::Relaxed));
    assert_eq!(source.shuffle(10, 0).map_parallel(|i| i).prefetch(3).take(5).count(), 5);
    // The threads have ended when they have let go of the source.
    while Arc::strong_count(&read) > 1 {
        std::thread::yield_now();
    }
    assert!(read.load(Ordering::Relaxed) <= 5 + 10 + 2 * tf::config::num_threads() + 3 + 1);
}

#[test]
#[should_panic(expected = "a bad item")]
fn a_panic_on_a_thread_does_not_pass_for_the_end() {
    (0..10).map_parallel(|i| assert!(i < 5, "a bad item")).prefetch(2).for_each(drop);
}

/// The rows of each batch of items with these lengths, and the number of errors.
fn batched(lengths: impl Iterator<Item = usize>, size: usize) -> (Vec<Vec<usize>>, usize) {
    let items = lengths.enumerate().map(|(place, len)| tf::fill([len], place as i64));
    let (good, bad): (Vec<_>, Vec<_>) = items.batch(size).partition(Result::is_ok);
    let rows = |batch: Result<Tensor>| batch.unwrap().slice(s![.., 0]).to_vec::<i64>().unwrap();
    let rows = good.into_iter().map(|batch| rows(batch).iter().map(|&row| row as usize).collect());
    (rows.collect(), bad.len())
}

#[test]
fn odd_items_cost_only_themselves_wherever_they_stand_in_a_batch() {
    for odd in [&[0][..], &[32], &[32, 33, 34], &[31, 33, 64, 999]] {
        let (batches, errors) =
            batched((0..1000).map(|i| if odd.contains(&i) { 5 } else { 4 }), 32);
        let good: Vec<_> = (0..1000).filter(|i| !odd.contains(i)).collect();
        assert_eq!(batches, good.chunks(32).collect::<Vec<_>>());
        assert_eq!(errors, odd.len());
    }
}

#[test]
fn items_may_change_their_shape_from_batch_to_batch() {
    assert_eq!(batched([1, 1, 2, 2, 3].into_iter(), 2), (vec![vec![0, 1], vec![2, 3], vec![4]], 0));
    // A change in the middle of a batch costs the items before it.
    assert_eq!(batched([1, 1, 2, 2, 2, 2].into_iter(), 3), (vec![vec![2, 3, 4], vec![5]], 2));
}

#[test]
fn endless_bad_items_are_reported_as_they_come() {
    let ragged = (1..).map(|len: usize| tf::zeros([len], DType::F32));
    assert!(ragged.batch(4).take(20).all(|batch| batch.is_err()));
    let failed = std::iter::repeat_with(|| tf::matmul(c(1), c(1)));
    assert!(failed.batch(4).take(20).all(|batch| batch.is_err()));
}
