//! Whether a region should run in chunks, and in how many.
//!
//! Costs are in bytes that come from beyond a core's own cache. Smaller chunks keep more of the
//! batch's values in that cache, but each chunk reads the weights again.

use super::super::bytes;
use super::{Port, Shard};

/// Values up to the first size stay in a core's own cache. Values from the second size on go to
/// main memory.
const CACHED: [f64; 2] = [(64 << 10) as f64, (16 << 20) as f64];
/// The cost of a byte of an intermediate value, which is written and then read, relative to a byte
/// of a weight.
const VALUE: f64 = 1.3;
/// What it costs to start an op.
const OP: f64 = (4 << 10) as f64;
/// The most that an op loses by being split among threads on its own, or by being too small to
/// split.
const SHARING: f64 = (32 << 10) as f64;
/// What it costs to start the threads and to wait for them.
const LAUNCH: f64 = (128 << 10) as f64;
/// The most that the busiest thread may do, relative to an even share.
const MAX_IMBALANCE: f64 = 1.08;

pub(super) struct Choice {
    pub(super) chunks: usize,
    /// What they save.
    pub(super) gain: f64,
}

/// The best number of chunks, unless the ops are better run one after another.
pub(super) fn chunks(shard: &Shard, threads: usize) -> Option<Choice> {
    if (shard.units.div_ceil(threads) * threads) as f64 > shard.units as f64 * MAX_IMBALANCE {
        return None;
    }
    let total = |ports: &[Port], is_chosen: fn(&Option<usize>) -> bool| {
        let chosen = ports.iter().filter(|port| is_chosen(&port.axis));
        chosen.map(|port| bytes(&port.whole) as f64).sum::<f64>()
    };
    let weights = total(&shard.inputs, Option::is_none) + total(&shard.outputs, Option::is_none);
    // A chunk of an input's first axis is read where it lies.
    let gathered = total(&shard.inputs, |&axis| axis > Some(0));
    let copied = gathered / 2.0 + 2.0 * total(&shard.outputs, Option::is_some);
    let values = shard.nodes.iter().filter(|(node, _)| !node.op.may_be_identity());
    let values = values.flat_map(|(node, cut)| node.outputs.iter().zip(&*cut.outputs));
    let sizes: Vec<_> = values.filter_map(|(x, axis)| axis.map(|_| bytes(x) as f64)).collect();

    let in_parts = |parts: usize, weight_reads: usize| {
        let [near, far] = CACHED;
        let spilled = |size: &f64| {
            VALUE * size * (size / parts as f64 / near).log(far / near).clamp(0.0, 1.0)
        };
        sizes.iter().map(spilled).sum::<f64>()
            + weight_reads as f64 * (weights + OP * sizes.len() as f64)
    };
    let sharing: f64 = sizes.iter().map(|size| size.min(SHARING)).sum();
    let as_it_is = in_parts(threads, 1) + if threads > 1 { sharing } else { 0.0 };

    let counts =
        std::iter::successors(Some(1), |each| Some(each + 1 + each / 4)).map(|each| each * threads);
    let counts = counts.take_while(|&chunks| chunks <= shard.units);
    let costs = counts.map(|chunks| (chunks, in_parts(chunks, chunks) + copied + LAUNCH));
    let (chunks, cost) = costs.min_by(|a, b| a.1.total_cmp(&b.1))?;
    (cost < as_it_is).then_some(Choice { chunks, gain: as_it_is - cost })
}
