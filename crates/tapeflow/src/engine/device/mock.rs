//! A second backend, to test that the trait is all that a device needs. Its memory is a vector, and
//! its one kernel interprets the expressions of element-wise rows.

use super::backend::{Adapter, Backend, DeviceMemory};
use super::{Device, GpuUsage};
use crate::engine::error::ensure;
use crate::engine::op::{Primitive, Several};
use crate::engine::ops::elementwise::Row;
use crate::engine::ops::elementwise::expression::{Expression, Function, Term};
use crate::{self as tf, DType, ErrorKind, Result, Tensor, TensorSpec};

pub(super) struct Mock(Device);

impl Backend for Mock {
    fn adapters() -> Vec<Adapter> {
        vec![Adapter { description: "a mock".into(), is_emulated: true }]
    }

    fn open(_: usize, device: Device) -> Result<Self> {
        Ok(Self(device))
    }

    fn device(&self) -> Device {
        self.0
    }

    fn run(
        &'static self,
        op: &dyn Primitive,
        inputs: &mut [Tensor],
        outputs: &[TensorSpec],
    ) -> Result<Option<Several<Tensor>>> {
        ensure!(op.name() != "Floor", Unsupported, "the mock has failed");
        let expression = op.downcast::<Row>().and_then(|row| (row.expression)(inputs[0].dtype()));
        let Some(expression) = expression else { return Ok(None) };
        let inputs = inputs.iter().map(Tensor::to_vec).collect::<Result<Vec<Vec<f32>>>>()?;
        let element = |i: usize| {
            interpret(expression, &inputs.iter().map(|x| x[i % x.len()]).collect::<Vec<_>>())
        };
        let values: Option<Vec<f32>> = (0..outputs[0].count()?).map(element).collect();
        Ok(values.map(|values| Tensor::resident(self, Box::new(values), &outputs[0]).into()))
    }

    fn view(&'static self, x: &Tensor, start: usize, spec: &TensorSpec) -> Result<Tensor> {
        let values = x.values::<f32>()?[start..][..spec.count()?].to_vec();
        Ok(Tensor::resident(self, Box::new(values), spec))
    }

    fn read(&self, memory: &DeviceMemory, out: &mut [u8]) -> Result<()> {
        out.copy_from_slice(bytemuck::cast_slice(memory.downcast_ref::<Vec<f32>>().unwrap()));
        Ok(())
    }

    fn usage(&self) -> GpuUsage {
        GpuUsage { bytes_in_use: 0, peak_bytes: 0, submissions: 0, reads: 0 }
    }

    fn set_memory_limit(&self, _: Option<u64>) {}
}

fn interpret(expression: Expression, arguments: &[f32]) -> Option<f32> {
    let (function, operands) = match expression.0 {
        Term::Argument(index) => return Some(arguments[*index]),
        Term::Constant(value) => return Some(*value as f32),
        Term::Call(function, operands) => (function, operands),
    };
    let x: Vec<_> = operands.iter().map(|&x| interpret(x, arguments)).collect::<Option<_>>()?;
    match function {
        Function::Sub => Some(x[0] - x[1]),
        Function::Mul => Some(x[0] * x[1]),
        Function::Tanh => Some(x[0].tanh()),
        _ => None,
    }
}

const MOCK: Device = Device::Gpu(0);

#[test]
fn a_backend_runs_what_it_can_and_the_cpu_runs_the_rest() -> Result<()> {
    let (gradient, profile) = tf::profiler::profile(|| {
        tf::device(MOCK, || {
            let w = tf::Variable::new([0.5f32, -1.0])?;
            let tape = tf::GradientTape::new();
            tape.gradient(tf::reduce_sum(tf::tanh(&w), ..), &w)
        })
    });
    let gradient = gradient?;
    assert_eq!(gradient.device(), MOCK);
    tf::debugging::assert_near(gradient, [0.786_448f32, 0.419_974], 1e-5, "1 - tanh²")?;

    let calls = |name| profile.ops().iter().find(|op| op.name == name).unwrap();
    assert_eq!((calls("TanhGrad").gpu_calls, calls("TanhGrad").fallbacks), (1, 0));
    assert_eq!((calls("Sum").gpu_calls, calls("Sum").fallbacks), (0, 1));
    Ok(())
}

#[test]
fn an_error_of_a_backend_is_not_taken_for_a_missing_kernel() {
    let floor = tf::device(MOCK, || tf::floor([0.5f32, 1.5]).check());
    assert_eq!(floor.unwrap_err().kind(), ErrorKind::Unsupported);
}

#[test]
fn other_threads_get_the_device_through_a_context() -> Result<()> {
    use tf::data::Dataset;
    let place = |_| tf::tanh(tf::ones([2], DType::F32)).device();
    let (context, mapped, prefetched) = tf::device(MOCK, || {
        Ok((tf::Context::current(), (0..3).map_parallel(place), (0..3).map(place).prefetch(2)))
    })?;
    assert_eq!(mapped.chain(prefetched).collect::<Vec<_>>(), [MOCK; 6]);
    let worker = std::thread::spawn(move || [context.enter(|| place(0)), place(0)]);
    assert_eq!(worker.join().unwrap(), [MOCK, Device::Cpu]);
    Ok(())
}
