//! Shaders that have been compiled.

use std::sync::{Arc, Mutex};

use foldhash::HashMap;

use crate::driver::Driver;
use crate::lock::lock;
use crate::source::Source;
use crate::{Error, Result};

/// The most pipelines that are cached. Sizes are parameters, so only a program that keeps making
/// new chains reaches this.
const MAX_KEPT: usize = 4096;

pub(crate) struct Pipeline {
    pub(crate) compiled: wgpu::ComputePipeline,
    pub(crate) layout: wgpu::BindGroupLayout,
}

#[derive(Default)]
pub(crate) struct Pipelines(Mutex<HashMap<Source, Arc<Pipeline>>>);

impl Pipelines {
    pub(crate) fn get(&self, driver: &Driver, source: Source) -> Result<Arc<Pipeline>> {
        if let Some(pipeline) = lock(&self.0).get(&source) {
            return Ok(Arc::clone(pipeline));
        }
        let pipeline = driver.attempt(|device| source.compile(device));
        let pipeline = Arc::new(pipeline.map_err(|error| Error::Driver(error.to_string()))?);
        let mut pipelines = lock(&self.0);
        if pipelines.len() == MAX_KEPT {
            pipelines.clear();
        }
        pipelines.insert(source, Arc::clone(&pipeline));
        Ok(pipeline)
    }
}

impl Source {
    fn compile(&self, device: &wgpu::Device) -> Pipeline {
        use wgpu::BufferBindingType::{Storage, Uniform};
        let entry = |(binding, ty)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
            count: None,
        };
        let arrays = self.bindings().map(|is_written| Storage { read_only: !is_written });
        let entries: Vec<_> = (0..).zip([Uniform].into_iter().chain(arrays)).map(entry).collect();
        let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
            label: None,
            entries: &entries,
        });

        let compiled = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: Some(&device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                bind_group_layouts: &[Some(&layout)],
                ..Default::default()
            })),
            module: &device.create_shader_module(wgpu::ShaderModuleDescriptor {
                label: None,
                source: wgpu::ShaderSource::Wgsl(self.text().into()),
            }),
            entry_point: None,
            // Every kernel writes its shared memory before it reads it.
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        });
        Pipeline { compiled, layout }
    }
}
