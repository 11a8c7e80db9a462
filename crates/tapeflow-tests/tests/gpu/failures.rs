//! What a GPU cannot do. A lost device is tested in the GPU's own crate, which can lose one.

use tapeflow::config::{gpu_usage, set_gpu_memory_limit};
use tapeflow::nn::sparse_softmax_cross_entropy_with_logits;
use tapeflow::optimizers::{Adam, Optimizer};

use super::*;

#[test]
fn a_missing_adapter_is_named() {
    let missing = Device::Gpu(200);
    assert_fails(tf::device(missing, || Ok(())), ErrorKind::NotFound, "opening gpu:200");
    assert_fails(c(1).to_device(missing).check(), ErrorKind::NotFound, "adapter");
    assert_fails(gpu_usage(Device::Cpu), ErrorKind::InvalidArgument, "cpu is not a GPU");
}

#[test]
fn a_tensor_past_the_limit_of_a_buffer_is_refused_at_once() -> Result<()> {
    let _turn = sharing();
    let huge = strictly(|| Ok(tf::ones([1 << 16, 1 << 16], DType::F32)))?;
    assert_fails(huge.check(), ErrorKind::TooLarge, "past the adapter's limit");
    Ok(())
}

#[test]
fn a_step_that_runs_out_of_memory_changes_nothing_and_can_be_taken_later() -> Result<()> {
    let _turn = alone();
    let weights = strictly(|| Ok([v([1, 1]), Variable::new(tf::ones([1 << 16], DType::F32))?]))?;
    let (adam, snapshots) = (Adam::new(&weights, 0.5)?, weights.each_ref().map(Variable::value));

    tf::config::release_cached_memory();
    // There is room to copy the first weight away from its snapshot, and not the second.
    set_gpu_memory_limit(GPU, Some(gpu_usage(GPU)?.bytes_in_use + 4096))?;
    let refused = adam.apply(&snapshots);
    set_gpu_memory_limit(GPU, None)?;
    assert_fails(refused, ErrorKind::TooLarge, "GPU: there is no memory for 262144 more bytes");
    assert_is(&weights[0], [1, 1]);
    assert_is(adam.iterations(), 0);

    adam.apply(&snapshots)?;
    assert_near(&weights[0].value(), &c([0.5, 0.5]), 1e-4);
    Ok(())
}

#[test]
fn the_batches_of_a_dataset_on_the_host_need_not_fit_together() -> Result<()> {
    let _turn = alone();
    let batches: Vec<_> = (0..8).map(|n| tf::fill([1 << 16], n as f32)).collect();
    tf::config::release_cached_memory();
    set_gpu_memory_limit(GPU, Some(gpu_usage(GPU)?.bytes_in_use + (1 << 20)))?;
    let twice = batches.iter().chain(&batches);
    let means = strictly(|| {
        twice.map(|x| tf::reduce_mean(x, ..).scalar::<f32>()).collect::<Result<Vec<_>>>()
    });
    set_gpu_memory_limit(GPU, None)?;
    assert_eq!(means?, [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0].repeat(2));
    Ok(())
}

#[test]
fn an_index_out_of_range_is_an_error_wherever_it_was_computed() -> Result<()> {
    let _turn = sharing();
    strictly(|| {
        let table = v([[1, 2], [3, 4]]);
        for indices in [tf::constant([0, 2]), tf::cast(c([0, 1]) * 2, DType::I32)] {
            for outcome in [
                tf::gather(&table, &indices, 0).check(),
                sparse_softmax_cross_entropy_with_logits(&indices, &table).check(),
                table.scatter_add(&indices, 1),
            ] {
                assert_fails(outcome, ErrorKind::OutOfRange, "index 2 is not in 0..2");
            }
        }
        assert_is(&table, [[1, 2], [3, 4]]);
        Ok(())
    })
}
