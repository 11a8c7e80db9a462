//! Putting a shader together with its arguments.
//!
//! A kernel's WGSL declares nothing. Each argument is given once, by name, and brings its own
//! declaration: a number `n` is `p.n`, an array `x` is read by `x(i)` and written by
//! `set_x(i, value)`. The text depends on names and types alone, so one pipeline serves every size.

use std::fmt::{self, Write};

use tapeflow_kernels::strided::View;

use crate::pipelines::Source;
use crate::{Array, Element, Gpu, Operand, Result};

/// The threads of a workgroup: the most that every adapter allows.
pub(crate) const THREADS: usize = 256;
/// The most steps that a kernel lets one loop take. A display's watchdog ends a long dispatch, and
/// Mesa's software driver silently ends a thread's loops after 65,535 steps in all.
pub(crate) const MAX_STEPS: usize = 1 << 14;

const BASICS: &str = include_str!("wgsl/basics.wgsl");
/// The elementary functions, for a kernel to [`include`](Shader::include).
pub(crate) const MATH: &str = include_str!("wgsl/math.wgsl");

#[must_use = "a shader does nothing until it is dispatched"]
pub(crate) struct Shader<'a> {
    gpu: &'a Gpu,
    source: Source,
    fields: String,
    parameters: Vec<u32>,
    buffers: Vec<&'a wgpu::Buffer>,
}

impl Gpu {
    /// Starts a shader whose main part is `code`.
    pub(crate) fn shader(&self, code: &'static str) -> Shader<'_> {
        let source = Source { files: vec![BASICS, code], ..Source::default() };
        Shader {
            gpu: self,
            source,
            fields: String::new(),
            parameters: Vec::new(),
            buffers: Vec::new(),
        }
    }
}

impl<'a> Shader<'a> {
    pub(crate) fn include(mut self, code: &'static str) -> Self {
        self.source.files.push(code);
        self
    }

    pub(crate) fn define(mut self, code: impl fmt::Display) -> Self {
        writeln!(self.source.generated, "{code}").expect("a string takes any text");
        self
    }

    fn parameter(mut self, name: impl fmt::Display, kind: &str, bits: u32) -> Self {
        write!(self.fields, "{name}: {kind}, ").expect("a string takes any text");
        self.parameters.push(bits);
        self
    }

    /// A `u32`. Arithmetic on it wraps, so it may stand for a negative step.
    pub(crate) fn size(self, name: impl fmt::Display, value: usize) -> Self {
        self.parameter(name, "u32", value as u32)
    }

    pub(crate) fn real(self, name: &str, value: f64) -> Self {
        self.parameter(name, "f32", (value as f32).to_bits())
    }

    pub(crate) fn input(self, name: &str, array: &'a Array) -> Self {
        self.array(name, array, false)
    }

    /// An array to write to, which must not be shared. It can be read too.
    pub(crate) fn output(self, name: &str, array: &'a Array) -> Self {
        let (kind, value) = match array.element {
            Element::Bool => ("bool", "u32(value)"),
            other => (other.name(), "value"),
        };
        self.array(name, array, true).define(format_args!(
            "fn set_{name}(i: u32, value: {kind}) {{ {name}_data[p.{name}_start + i] = {value}; }}"
        ))
    }

    fn array(mut self, name: &str, array: &'a Array, is_written: bool) -> Self {
        self.buffers.push(array.buffer());
        self.source.is_written.push(is_written);
        let (binding, kind) = (self.buffers.len(), array.element.name());
        let access = if is_written { "read_write" } else { "read" };
        let stored = if array.element == Element::Bool { "u32" } else { kind };
        self.size(format_args!("{name}_start"), array.start).define(format_args!(
            "@group(0) @binding({binding}) var<storage, {access}> {name}_data: array<{stored}>;
            fn {name}(i: u32) -> {kind} {{ return {kind}({name}_data[p.{name}_start + i]); }}"
        ))
    }

    /// Has `name(i)` give the position of the view's element number `i`.
    pub(crate) fn view(mut self, name: &str, view: &View) -> Self {
        let mut steps = String::new();
        for (axis, &(size, stride)) in view.axes().iter().enumerate().rev() {
            let [size_name, stride_name] =
                ["size", "stride"].map(|of| format!("{name}_{of}{axis}"));
            self = self.size(&size_name, size).size(&stride_name, stride as usize);
            steps += &match axis {
                0 => format!("at += i * p.{stride_name};"),
                _ => format!("at += i % p.{size_name} * p.{stride_name}; i /= p.{size_name};"),
            };
        }
        self.size(format_args!("{name}_offset"), view.offset()).define(format_args!(
            "fn {name}(index: u32) -> u32 {{
                var i = index; var at = p.{name}_offset; {steps} return at;
            }}"
        ))
    }

    /// Has `name(i)` give the operand's element number `i`.
    pub(crate) fn operand(self, name: &str, operand: &'a Operand) -> Self {
        let kind = operand.element().name();
        let (shader, value) = match *operand {
            Operand::Array(ref array, ref view) => (
                self.input(&format!("{name}_all"), array).view(&format!("{name}_at"), view),
                format!("{name}_all({name}_at(i))"),
            ),
            Operand::Scalar(element, bits) => (
                self.parameter(format_args!("{name}_low"), "u32", bits as u32).parameter(
                    format_args!("{name}_high"),
                    "u32",
                    (bits >> 32) as u32,
                ),
                match element {
                    Element::Bool => format!("bool(p.{name}_low)"),
                    Element::I64 => format!("(i64(p.{name}_high) << 32u) | i64(p.{name}_low)"),
                    Element::F32 | Element::I32 => format!("bitcast<{kind}>(p.{name}_low)"),
                },
            ),
        };
        shader.define(format_args!("fn {name}(i: u32) -> {kind} {{ return {value}; }}"))
    }

    /// Queues a call of `element(i)` for each `i` below `len`.
    pub(crate) fn for_each(self, len: usize) -> Result<()> {
        let run = "fn run(group: u32, thread: u32) {
            let i = group * THREADS + thread;
            if i < p.elements { element(i); }
        }";
        self.size("elements", len).include(run).for_groups(len.div_ceil(THREADS))
    }

    /// Queues a call of `run(group, thread)` for each thread of `count` workgroups.
    pub(crate) fn for_groups(self, count: usize) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        let down =
            count.div_ceil(self.gpu.driver.limits.max_compute_workgroups_per_dimension as usize);
        let across = count.div_ceil(down);
        let Self { gpu, mut source, fields, parameters, buffers } =
            self.size("groups", count).size("groups_across", across);
        source.generated += &format!("struct Parameters {{ {fields} }}");
        let grid = [across as u32, down as u32];
        let pipeline = gpu.pipelines.get(&gpu.driver, source)?;
        gpu.queue.dispatch(pipeline, bytemuck::cast_slice(&parameters), &buffers, grid)
    }
}
