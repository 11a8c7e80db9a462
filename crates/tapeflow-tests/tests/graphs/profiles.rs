use std::time::Duration;

use serde_json::Value;
use tapeflow::profiler::{Profile, profile};

use crate::prelude::*;

fn calls(profile: &Profile, name: &str) -> usize {
    profile.ops().iter().find(|op| op.name == name).map_or(0, |op| op.calls)
}

#[test]
fn each_op_is_counted_with_its_memory() {
    let x = tf::ones([512, 512], DType::F32);
    let (kept, profile) = profile(|| [tf::tanh(&x), tf::tanh(&x), tf::exp(tf::sin(&x))]);
    let allocated = |name| profile.ops().iter().find(|op| op.name == name).unwrap().allocated_bytes;
    assert_eq!(["Tanh", "Sin", "Exp"].map(|name| calls(&profile, name)), [2, 1, 1]);
    assert_eq!(["Tanh", "Sin", "Exp"].map(allocated), [2 << 20, 1 << 20, 0]);
    assert!(profile.peak_bytes() >= (1 + kept.len()) << 20);
    assert!(
        profile.to_string().lines().any(|line| line.starts_with("Tanh") && line.ends_with(" 2.00"))
    );
}

#[test]
fn a_trace_has_the_ops_of_a_loop_inside_it_with_their_lines() -> Result<()> {
    let f = tf::function(|x: Tensor| {
        let step = |(i, x): (Tensor, Tensor)| Ok((i + 1, tf::matmul(&x, &x)));
        tf::while_loop((tf::constant(0), x), |(i, _)| Ok(tf::less(i, 3)), step)
    });
    let (result, profile) = profile(|| f.call(c([[1]])));
    assert_eq!(result.map(|_| calls(&profile, "MatMul"))?, 3);

    let folder = tapeflow_tests::scratch();
    let path = folder.path().join("trace.json");
    profile.write_trace(&path)?;
    let trace: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let named = |name| events.iter().find(|event| event["name"] == name).unwrap();
    let [outer, inner] = ["While", "MatMul"].map(named).map(|event| {
        let [start, length] = ["ts", "dur"].map(|key| event[key].as_f64().unwrap());
        start..start + length
    });
    assert!(outer.start <= inner.start && inner.end <= outer.end, "{outer:?} and {inner:?}");
    assert!(named("MatMul")["args"].to_string().contains("profiles.rs:"));
    Ok(())
}

#[test]
fn a_timeout_ends_a_loop_eager_or_traced_and_nothing_after_it() -> Result<()> {
    let endless = |x: Tensor| tf::while_loop(x, |x| Ok(tf::less(x, 2)), |x| Ok(tf::sin(x)));
    let (traced, short) = (tf::function(endless), Duration::from_millis(5));
    assert_fails(tf::with_timeout(short, || endless(c(1))), ErrorKind::DeadlineExceeded, "timeout");
    let nested = tf::with_timeout(short, || tf::with_timeout(Duration::MAX, || traced.call(c(1))));
    assert_fails(nested, ErrorKind::DeadlineExceeded, "timeout");
    assert_is(traced.call(c(5))?, 5);
    Ok(())
}
