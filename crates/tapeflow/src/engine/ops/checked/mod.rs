//! Checks every primitive against finite differences, in both modes, and fails if one has no entry
//! in the table.

mod batches;
mod cuts;
mod exported;
#[cfg(feature = "gpu")]
mod gpu;
mod table;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::panic::AssertUnwindSafe;
use std::path::Path;

use crate::engine::debugging::check_both_modes;
use crate::engine::op::OpRef;
use crate::engine::random::stateless_uniform;
use crate::{DType, GradientTape, Result, Tensor, TensorSpec, complex, or_zeros};

/// Primitives that no function of tensors reaches, and why.
const EXEMPT: [(&str, &str); 30] = [
    ("Outline", "is added to a body after it has been traced"),
    ("AllReduce", "needs several ranks"),
    ("Aggregate", "needs several ranks"),
    ("AllGather", "needs several ranks"),
    ("WeightedMean", "needs several ranks"),
    ("Finished", "is made only by the compiler"),
    ("Banded", "is made only by the compiler"),
    ("ProductByHalves", "is made only by the compiler"),
    ("AddProduct", "is made only by the compiler"),
    ("Chain", "is made only by the compiler"),
    ("Sharded", "is made only by the compiler"),
    ("Formula", "updates variables"),
    ("PlaceInTable", "gives integers"),
    ("Routine", "is one of TensorFlow's ops on data, which the conformance cases check"),
    ("ReadTable", "reads variables"),
    ("Change", "updates variables"),
    ("Raw", "is only written to a file"),
    ("Assign", "updates a variable"),
    ("Combine", "updates a variable"),
    ("Commit", "updates variables"),
    ("JointNorm", "exists only in an optimizer's step"),
    ("Update", "updates variables"),
    ("Row", "stands for the rows, which are counted one by one"),
    ("CountRows", "passes an integer on"),
    ("WriteSummary", "computes nothing"),
    ("Masked", "only stands for another op in a backward pass"),
    ("NoOp", "computes nothing"),
    ("PreventGradient", "refuses a gradient"),
    ("Placeholder", "exists only where no tape can reach"),
    ("ToDefault", "is the gradient of a placeholder"),
];

/// An op, and its inputs.
type Applied = (OpRef, Vec<Tensor>);

thread_local! {
    static APPLIED: RefCell<Option<Vec<Applied>>> = const { RefCell::new(None) };
}

/// Called for each op that is applied.
pub(crate) fn note(op: &OpRef, inputs: &[Tensor]) {
    APPLIED.with_borrow_mut(|applied| {
        applied.iter_mut().for_each(|applied| applied.push((op.clone(), inputs.to_vec())));
    });
}

fn leading_name(text: &str) -> String {
    text.chars().take_while(char::is_ascii_alphanumeric).collect()
}

/// An input of an entry: its shape, and the range of its real parts.
#[derive(Clone, Copy)]
struct Input {
    dims: &'static [usize],
    range: (f64, f64),
    is_complex: bool,
}

impl Input {
    fn draw(self, seed: [usize; 2]) -> Tensor {
        let part = |seed, (low, high): (f64, f64)| {
            stateless_uniform(self.dims, seed, low, high, DType::F64)
        };
        let real = part(seed, self.range);
        if self.is_complex {
            complex(real, part([seed[0], seed[1] + 100], (0.2, 0.9)))
        } else {
            real
        }
    }
}

struct Entry {
    source: &'static str,
    inputs: Vec<Input>,
    function: fn(&[Tensor]) -> Result<Tensor>,
}

impl Entry {
    fn inputs(&self, seed: usize) -> Vec<Tensor> {
        self.inputs.iter().enumerate().map(|(index, input)| input.draw([seed, index])).collect()
    }

    /// The ops of the function and of its gradient.
    fn applied(&self) -> Result<Vec<Applied>> {
        self.applied_at(0)
    }

    fn applied_at(&self, seed: usize) -> Result<Vec<Applied>> {
        let (tape, inputs) = (GradientTape::new(), self.inputs(seed));
        tape.watch(&inputs);
        APPLIED.set(Some(Vec::new()));
        drop(tape.gradient((self.function)(&inputs)?, or_zeros(&inputs))?);
        Ok(APPLIED.take().unwrap_or_default())
    }
}

#[test]
fn every_entry_matches_finite_differences_to_third_order_and_forwards_to_second() {
    // A gradient op first runs at order 1, so order 3 checks its own second derivative.
    let mut failures = Vec::new();
    for entry in table::entries() {
        for seed in 0..2 {
            if let Err(error) = check_both_modes(&entry.function, &entry.inputs(seed), 3, 2) {
                failures.push(format!("{}: {error}", entry.source));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// Ones, in shapes that differ from that of `x` along one axis.
fn resized(x: &Tensor) -> Vec<Tensor> {
    let dims = x.dims().unwrap();
    let resized = |axis, size| {
        let dims: Vec<_> =
            (0..).zip(dims).map(|(own, &n)| if own == axis { size } else { n }).collect();
        crate::ones(dims, x.dtype())
    };
    (0..dims.len()).flat_map(|axis| [0, 1, 7].map(|size| resized(axis, size))).collect()
}

/// Inputs like `x` that an entry was not written for.
fn misfits(x: &Tensor) -> Vec<Tensor> {
    let sizes = resized(x).into_iter();
    let ranks = [crate::reduce_sum(x, ..), crate::reshape(x, [-1]), crate::expand_dims(x, 0)];
    let dtypes = [DType::Bool, DType::I8, DType::U64, DType::F16, DType::Complex64];
    let values = [0.0, f64::NAN, f64::INFINITY, 1e300].map(|factor| x * factor);
    sizes.chain(ranks).chain(dtypes.map(|dtype| crate::cast(x, dtype))).chain(values).collect()
}

#[test]
fn no_entry_panics_on_inputs_that_do_not_fit() {
    let mut failures = Vec::new();
    for entry in table::entries() {
        let inputs = entry.inputs(0);
        let all: Vec<_> = inputs.iter().map(misfits).collect();
        let with_one = all.iter().enumerate().flat_map(|(index, misfits)| {
            let inputs = &inputs;
            misfits.iter().map(move |x| {
                [&inputs[..index], std::slice::from_ref(x), &inputs[index + 1..]].concat()
            })
        });
        // The last misfits of each input are of the same kinds.
        let with_all =
            (1..=12).map(|back| all.iter().map(|own| own[own.len() - back].clone()).collect());
        for inputs in with_one.chain(with_all) {
            let attempt = AssertUnwindSafe(|| {
                let tape = GradientTape::new();
                inputs.iter().filter(|x| x.dtype().is_differentiable()).for_each(|x| tape.watch(x));
                tape.gradient((entry.function)(&inputs)?, or_zeros(&inputs))
            });
            if std::panic::catch_unwind(attempt).is_err() {
                failures.push(format!("{} on {inputs:?}", entry.source));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn sizes_that_an_entry_refuses_are_refused_when_a_trace_does_not_know_them() -> Result<()> {
    let (mut failures, mut refused) = (Vec::new(), 0);
    for entry in table::entries() {
        let inputs = entry.inputs(0);
        let any_size = |x: &Tensor| Ok(TensorSpec::new(x.dtype(), vec![-1; x.rank()?]));
        let traced = crate::function(|inputs: Vec<Tensor>| (entry.function)(&inputs))
            .input_signature(inputs.iter().map(any_size).collect::<Result<Vec<_>>>()?);
        for index in 0..inputs.len() {
            for x in resized(&inputs[index]) {
                let inputs = [&inputs[..index], &[x], &inputs[index + 1..]].concat();
                let Err(error) = (entry.function)(&inputs).and_then(|y| y.check()) else {
                    continue;
                };
                refused += 1;
                if traced.call(inputs).is_ok() {
                    failures.push(format!("{} does not fail with: {error}", entry.source));
                }
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert!(refused > 500, "only {refused} inputs were refused");
    Ok(())
}

#[test]
fn every_primitive_has_an_entry() -> Result<()> {
    let mut missing = BTreeSet::new();
    declared_primitives(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &mut missing);
    for (name, reason) in EXEMPT {
        assert!(missing.remove(name), "{name}, which {reason}, no longer exists");
    }
    assert!(
        missing.contains("MatMul") && missing.contains("Tanh"),
        "the search for primitives is broken"
    );

    for entry in table::entries() {
        for (op, _) in entry.applied()? {
            missing.remove(&leading_name(&format!("{:?}", &*op)));
        }
    }
    assert!(missing.is_empty(), "no entry of the table applies {missing:?}");
    Ok(())
}

/// Adds the types that implement `Primitive`, and the element-wise rows, in the files under `path`.
fn declared_primitives(path: &Path, names: &mut BTreeSet<String>) {
    if path.is_dir() && !path.ends_with("checked") {
        path.read_dir()
            .unwrap()
            .for_each(|entry| declared_primitives(&entry.unwrap().path(), names));
    } else if path.is_file() {
        let text = std::fs::read_to_string(path).unwrap();
        for line in text.lines().map(str::trim).filter(|line| !line.starts_with("//")) {
            let row = line.split_once(" as ").filter(|_| line.contains(", cost "));
            let name = line.strip_prefix("impl Primitive for ").or(row.map(|(_, name)| name));
            names.extend(name.map(leading_name));
        }
    }
}
