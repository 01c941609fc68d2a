//! A stage's program as the tail of a matrix product. Its first slot holds the sums, and its last the output.

use std::sync::{Mutex, PoisonError};

use smallvec::smallvec;
use ulpine_kernel::prelude::*;

use super::cpu::{Script, run_alone};
use super::geometry::{Geometry, Operand};
use crate::Result;
use crate::expr::gpu::apply;
use crate::expr::program::{Action, Program};
use crate::expr::types::computed;
use crate::ops::matmul::{Formula, Interned, Matrices};

pub(super) struct Epilogue {
    program: Program,
    script: Script,
    slot_types: Vec<DType>,
    scalar_types: Vec<DType>,
}

impl Epilogue {
    /// Like the kernels that are compiled from it, it lasts as long as the process.
    pub(super) fn intern(program: Program, scalars: usize) -> Result<Interned> {
        static KNOWN: Mutex<Vec<&'static Epilogue>> = Mutex::new(Vec::new());
        let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&epilogue) = known.iter().find(|epilogue| epilogue.program == program) {
            return Ok(Interned(epilogue));
        }
        let (mut slot_types, mut scalar_types) = (vec![DType::U8; program.slots], vec![DType::U64; scalars]);
        for step in &program.steps {
            match step.action {
                Action::Load(slot, dtype) => slot_types[slot] = dtype,
                Action::Scalar(index) => scalar_types[index] = step.dtype,
                _ => {}
            }
        }
        slot_types[program.slots - 1] = program.stores[0].dtype;
        let epilogue =
            Box::leak(Box::new(Epilogue { script: Script::new(&program)?, program, slot_types, scalar_types }));
        known.push(epilogue);
        Ok(Interned(epilogue))
    }
}

impl Formula for Epilogue {
    fn array_types(&self) -> &[DType] {
        &self.slot_types[1..self.slot_types.len() - 1]
    }

    fn scalar_types(&self) -> &[DType] {
        &self.scalar_types
    }

    fn record(&self, sum: Val<Untyped>, elements: &[Val<Untyped>], scalars: &[Val<Untyped>]) -> Val<Untyped> {
        let mut values: Vec<Val<Untyped>> = Vec::new();
        for step in &self.program.steps {
            values.push(match step.action {
                Action::Constant(bits) => constant_of(step.dtype, bits),
                Action::Scalar(index) => scalars[index],
                Action::Load(0, _) => sum,
                Action::Load(slot, dtype) => elements[slot - 1].cast_to(computed(dtype)),
                Action::Apply(primitive) => apply(
                    primitive,
                    step.dtype,
                    &step.operands.iter().map(|&operand| values[operand]).collect::<Vec<_>>(),
                ),
                Action::Offset(_) | Action::Reduce(_) | Action::Locate(_) | Action::Scan => {
                    unreachable!("these are never planned in a tail")
                }
            });
        }
        values[self.program.stores[0].value]
    }

    unsafe fn run(&self, matrices: &[Matrices], [rows, columns]: [usize; 2], scalars: &[u64]) {
        let operand = |(matrices, dtype): (&Matrices, &DType)| Operand {
            address: matrices.address,
            element_bytes: dtype.size(),
            strides: [smallvec![matrices.row_stride], smallvec![matrices.column_stride]],
            segment_stride: 0,
        };
        let operands = matrices.iter().zip(&self.slot_types).map(operand).collect();
        let geometry = Geometry { sizes: [smallvec![rows], smallvec![columns]], operands, across: false };
        // SAFETY: the caller's promise.
        unsafe { run_alone(&self.program, &self.script, &geometry, scalars) }
    }
}
