//! Strings as the numbers of buckets, the same as TensorFlow's.

use siphasher::sip::SipHasher24;
use tapeflow_kernels::fingerprint::fingerprint;

use super::measuring;
use crate::engine::error::ensure;
use crate::engine::op::{Routine, compose};
use crate::{IntoTensor, Result, Tensor};

/// For each string, an `i64` below `buckets`. It is the same in every program and on every
/// machine.
///
/// ```
/// let buckets = tapeflow::strings::to_hash_bucket_fast(["Hello", "TensorFlow", "2.x"], 3);
/// assert_eq!(buckets.to_vec::<i64>()?, [0, 2, 2]);
/// # Ok::<(), tapeflow::Error>(())
/// ```
#[track_caller]
pub fn to_hash_bucket_fast(x: impl IntoTensor, buckets: usize) -> Tensor {
    const OP: &str = "StringToHashBucketFast";
    compose(OP, [x.into_tensor()], |[x]| Ok(bucketing(OP, buckets, fingerprint)?.apply(x)))
}

/// As [`to_hash_bucket_fast`], where nobody can choose strings that collide without knowing `key`.
#[track_caller]
pub fn to_hash_bucket_strong(x: impl IntoTensor, buckets: usize, key: [u64; 2]) -> Tensor {
    const OP: &str = "StringToHashBucketStrong";
    compose(OP, [x.into_tensor()], |[x]| {
        let routine = bucketing(OP, buckets, move |string| keyed_hash(key, string))?;
        Ok(routine.attr("key", key.map(|half| half as i64).to_vec()).apply(x))
    })
}

pub(crate) fn keyed_hash(key: [u64; 2], bytes: &[u8]) -> u64 {
    SipHasher24::new_with_keys(key[0], key[1]).hash(bytes)
}

pub(crate) fn bucketing(
    op: &'static str,
    buckets: usize,
    hash: impl Fn(&[u8]) -> u64 + Send + Sync + 'static,
) -> Result<Routine> {
    let is_count = i64::try_from(buckets).is_ok_and(|count| count > 0);
    ensure!(is_count, InvalidArgument, "there cannot be {buckets} buckets");
    let bucket = move |string: &[u8]| Ok((hash(string) % buckets as u64) as i64);
    Ok(measuring(op, bucket).attr("num_buckets", buckets))
}
