//! Chains of element-wise formulas, each chain as one generated shader.

use std::ops::Range;

use tapeflow_kernels::map::Source;

use crate::shader::MATH;
use crate::{Array, Element, Gpu, Operand, Result};

/// An element-wise function, in WGSL. It may call those of `math.wgsl` and `basics.wgsl`.
#[derive(Clone, Copy)]
pub struct Formula {
    /// The names of its arguments.
    pub arguments: &'static [&'static str],
    /// Its value.
    pub expression: &'static str,
    /// The type of its value.
    pub result: Element,
}

impl Formula {
    /// `x` where `condition` holds, and otherwise `y`.
    pub fn select(result: Element) -> Self {
        Self { arguments: &["condition", "x", "y"], expression: "select(y, x, condition)", result }
    }

    /// The conversion that Rust's `as` makes, with whatever is not zero true.
    pub fn cast(from: Element, result: Element) -> Self {
        use Element::{Bool, F32, I32, I64};
        let expression = match (from, result) {
            (Bool, Bool) => "x",
            (Bool, I64) => "i64(i32(x))",
            (_, Bool) => "!(x == 0)",
            // WGSL stops at the largest integer that is a float too.
            (F32, I32) => "select(select(i32(x), 0x7fffffff, x >= 0x1p31), 0, is_nan(x))",
            (F32, I64) => "select(select(i64(x), 0x7fffffffffffffff, x >= 0x1p63), 0, is_nan(x))",
            (_, F32) => "f32(x)",
            (_, I32) => "i32(x)",
            (_, I64) => "i64(x)",
        };
        Self { arguments: &["x"], expression, result }
    }
}

/// One formula of a chain.
pub struct Link<'a> {
    /// What it computes.
    pub formula: Formula,
    /// What it reads.
    pub inputs: &'a [Source],
    /// Whether the chain gives its result.
    pub is_output: bool,
}

/// A chain, part of which may have been computed.
struct Chain<'a> {
    links: &'a [Link<'a>],
    operands: &'a [Operand],
    /// The result of each link that has been stored.
    stored: Vec<Option<Operand>>,
}

impl Chain<'_> {
    /// What the links of `piece` read from outside it.
    fn needs(&self, piece: Range<usize>) -> Vec<Source> {
        let mut needs = Vec::new();
        for &source in self.links[piece.clone()].iter().flat_map(|link| link.inputs) {
            if !needs.contains(&source) && !matches!(source, Source::Link(i) if i >= piece.start) {
                needs.push(source);
            }
        }
        needs
    }

    /// The links of `piece` whose results are read outside it.
    fn gives(&self, piece: Range<usize>) -> Vec<usize> {
        let later = &self.links[piece.end..];
        let is_read = |i| later.iter().any(|link| link.inputs.contains(&Source::Link(i)));
        piece.filter(|&i| self.links[i].is_output || is_read(i)).collect()
    }

    fn value(&self, source: Source) -> &Operand {
        match source {
            Source::Operand(i) => &self.operands[i],
            Source::Link(i) => self.stored[i].as_ref().expect("an earlier piece has given it"),
        }
    }

    fn bindings(&self, piece: Range<usize>) -> usize {
        let is_array = |&source: &Source| matches!(self.value(source), Operand::Array(..));
        self.needs(piece.clone()).into_iter().filter(is_array).count() + self.gives(piece).len()
    }

    fn element(&self, source: Source) -> Element {
        match source {
            Source::Operand(i) => self.operands[i].element(),
            Source::Link(i) => self.links[i].formula.result,
        }
    }

    /// A function for link number `index`, and the statement that calls it.
    fn render(&self, index: usize) -> [String; 2] {
        let Link { formula: Formula { arguments, expression, result }, inputs, .. } =
            self.links[index];
        let declare = |(name, &source)| format!("{name}: {}, ", self.element(source).name());
        let arguments: String = arguments.iter().zip(inputs).map(declare).collect();
        let values: String = inputs.iter().map(|&source| name(source) + ", ").collect();
        [
            format!("fn f{index}({arguments}) -> {} {{ return {expression}; }}", result.name()),
            format!("let {} = f{index}({values});", name(Source::Link(index))),
        ]
    }
}

fn name(source: Source) -> String {
    match source {
        Source::Operand(i) => format!("operand{i}"),
        Source::Link(i) => format!("link{i}"),
    }
}

impl Gpu {
    /// `formula` of the first `len` elements of `operands`.
    pub fn map_one(&self, formula: Formula, operands: &[Operand], len: usize) -> Result<Array> {
        let inputs: Vec<_> = (0..operands.len()).map(Source::Operand).collect();
        Ok(self
            .map(&[Link { formula, inputs: &inputs, is_output: true }], operands, len)?
            .remove(0))
    }

    /// The outputs of `links`. A chain with more arrays than a shader can bind runs in pieces.
    pub fn map(&self, links: &[Link], operands: &[Operand], len: usize) -> Result<Vec<Array>> {
        let mut chain = Chain { links, operands, stored: vec![None; links.len()] };
        let (mut start, mut outputs) = (0, Vec::new());
        while start < links.len() {
            let fits = |&end: &usize| chain.bindings(start..end) <= self.max_bindings();
            let end = (start + 1..=links.len()).rfind(fits).unwrap_or(start + 1);
            for (link, array) in self.map_piece(&chain, start..end, len)? {
                outputs.extend(links[link].is_output.then(|| array.clone()));
                chain.stored[link] = Some(array.into());
            }
            start = end;
        }
        Ok(outputs)
    }

    /// Whether one shader can bind this many `targets`, and `operands`.
    pub fn can_overwrite(&self, targets: usize, operands: &[Operand]) -> bool {
        let arrays = operands.iter().filter(|operand| matches!(operand, Operand::Array(..)));
        targets + arrays.count() <= self.max_bindings()
    }

    /// Runs `links` in one shader that allocates nothing. Each of `targets` is the number of a link
    /// and an [unshared](Self::unshare) array for its result. What those arrays hold now are the
    /// first operands, and `others` are the rest.
    pub fn overwrite(
        &self,
        links: &[Link],
        targets: &[(usize, Array)],
        others: &[Operand],
    ) -> Result<()> {
        let own = targets.iter().map(|(_, array)| array.clone().into());
        let operands: Vec<_> = own.chain(others.iter().cloned()).collect();
        let chain = Chain { links, operands: &operands, stored: Vec::new() };
        self.dispatch_piece(&chain, 0..links.len(), targets, targets.len(), targets[0].1.len)
    }

    fn max_bindings(&self) -> usize {
        self.driver.limits.max_storage_buffers_per_shader_stage as usize
    }

    fn map_piece(
        &self,
        chain: &Chain,
        piece: Range<usize>,
        len: usize,
    ) -> Result<Vec<(usize, Array)>> {
        let allocate = |link| Ok((link, self.allocate(chain.element(Source::Link(link)), len)?));
        let outputs: Vec<_> =
            chain.gives(piece.clone()).into_iter().map(allocate).collect::<Result<_>>()?;
        self.dispatch_piece(chain, piece, &outputs, 0, len).map(|()| outputs)
    }

    /// The first `in_place` operands are read from the outputs of the same numbers.
    fn dispatch_piece(
        &self,
        chain: &Chain,
        piece: Range<usize>,
        outputs: &[(usize, Array)],
        in_place: usize,
        len: usize,
    ) -> Result<()> {
        let (mut shader, mut body) = (self.shader(MATH), String::new());
        for source in chain.needs(piece.clone()) {
            let name = name(source);
            let read = match source {
                Source::Operand(index) if index < in_place => format!("out{}", outputs[index].0),
                _ => {
                    shader = shader.operand(&format!("read_{name}"), chain.value(source));
                    format!("read_{name}")
                }
            };
            body += &format!("let {name} = {read}(i);");
        }
        for [function, statement] in piece.map(|link| chain.render(link)) {
            shader = shader.define(function);
            body += &statement;
        }
        for (link, array) in outputs {
            shader = shader.output(&format!("out{link}"), array);
            body += &format!("set_out{link}(i, {});", name(Source::Link(*link)));
        }
        shader.define(format_args!("fn element(i: u32) {{ {body} }}")).for_each(len)
    }
}
