//! Matmul's part of the kernel registry.

use ulpine_kernel::{DType, Target};

use super::chain::Chains;
use super::direct::{Direct, DirectShape};
use super::dots::Dots;
use super::doubles::Doubles;
use super::epilogue::{Bias, EpilogueSpec};
use super::fma::{Chunks, Fma, FmaShape};
use super::layout::Encoding;
use super::mapped::Reading;
use super::merge::Merge;
use super::pack::Pack;
use super::patches::Patches;
use super::redo::Redo;
use super::shapes::{DIRECT_TILES, DOUBLES_SHAPES, FMA_SHAPES, TENSOR_SHAPES};
use super::tensor::RedoPlan;
use super::tiling::TensorKernel;
use super::vectors::{Source, Vectors};
use crate::ops::registry::Listed;

/// Each tile shape once. The layouts and epilogues take turns, so that every one of them is compiled too.
pub(crate) fn kernels(target: &'static Target) -> Vec<Listed> {
    let layouts = [[true, true], [true, false], [false, true], [false, false]];
    let terms = [(false, Bias::None), (false, Bias::PerColumn), (true, Bias::None), (true, Bias::PerOutput)];
    let turn = |i: usize, dtype| {
        (layouts[i % 4], EpilogueSpec { dtype, reads_c: terms[i % 4].0, bias: terms[i % 4].1, tail: None })
    };
    let mut kernels = Vec::new();

    for (dtype, every) in [(DType::F32, 1), (DType::F64, 2), (DType::F16, 5), (DType::BF16, 6)] {
        let shapes = FMA_SHAPES.into_iter().filter(|shape| shape.suits(target, dtype, false)).step_by(every);
        for (i, shape) in shapes.enumerate() {
            let ((along_k, epilogue), many_segments) = (turn(i, dtype), shape.suits(target, dtype, true));
            let (mut chunks, is_thin) = (along_k.map(Chunks::usual), shape.is_thin());
            if i % 3 == 2 {
                chunks = [Chunks::Interleaved; 2];
            }
            let turned = is_thin && i % 2 == 1;
            let kernel = Fma { dtype, shape, chunks, many_segments, apart: false, streams: is_thin, turned, epilogue };
            kernels.push(Listed::new(format!("matmul-fma-{shape}-{dtype}"), kernel, target));
        }
        let (along_k, epilogue) = turn(every, dtype);
        kernels.push(Listed::new(
            format!("matmul-patches-{dtype}"),
            Patches { dtype, along_k, wide: [true, every > 2], interleaved: every == 2, epilogue },
            target,
        ));
        kernels.push(Listed::new(format!("matmul-chains-{dtype}"), Chains { dtype, along_k, epilogue }, target));
        kernels.push(Listed::new(
            format!("matmul-merge-{dtype}"),
            Merge {
                guarded: dtype == DType::F32,
                scaled: true,
                by_warps: dtype == DType::F64,
                rows: if dtype == DType::F64 { 1 } else { 4 },
                refined: false,
                epilogue,
            },
            target,
        ));
    }

    for (i, shape) in FMA_SHAPES.into_iter().filter_map(FmaShape::refined).enumerate() {
        let ((along_k, epilogue), dtype) = (turn(i + 1, DType::F32), DType::F32);
        kernels.push(Listed::new(
            format!("matmul-refined-{shape}"),
            Fma {
                dtype,
                shape,
                chunks: along_k.map(Chunks::usual),
                many_segments: i > 0,
                apart: i == 0,
                streams: false,
                turned: false,
                epilogue,
            },
            target,
        ));
    }
    let (along_k, epilogue) = turn(1, DType::F32);
    kernels.push(Listed::new("matmul-refined-dots", Dots { at_once: 4, along_k, epilogue }, target));

    kernels.push(Listed::new(
        "matmul-refined-merge",
        Merge { guarded: false, scaled: false, by_warps: true, rows: 1, refined: true, epilogue },
        target,
    ));

    let unscaled = Merge {
        guarded: true,
        scaled: false,
        by_warps: false,
        rows: 1,
        refined: false,
        epilogue: turn(0, DType::F32).1,
    };
    kernels.push(Listed::new("matmul-direct-merge", unscaled, target));

    let encodings =
        [("fp32", Encoding::Split, 1), ("tf32", Encoding::Rounded, 3), ("bfloat16", Encoding::Native(DType::BF16), 6)];
    for (name, encoding, every) in encodings {
        kernels.push(Listed::new(
            format!("matmul-pack-{name}"),
            Pack { encoding, threads: if every == 6 { 128 } else { 256 }, held: if every == 3 { 8 } else { 4 } },
            target,
        ));
        for (i, shape) in
            TENSOR_SHAPES.into_iter().filter(|shape| shape.suits(target, encoding)).step_by(every).enumerate()
        {
            let kernel = TensorKernel {
                encoding,
                shape,
                readings: match shape.maps(encoding) {
                    true if shape.lends(encoding) => [Reading::AlongK, Reading::AcrossK],
                    true => [true, false].map(|along_k| Reading::Gathered { along_k }),
                    false => [Reading::Packed; 2],
                },
                guarded: encoding.guarded().is_some(),
                epilogue: turn(i, encoding.source()).1,
            };
            if shape.maps(encoding) && shape.lends(encoding) {
                let pair = TensorKernel { shape: shape.paired(), ..kernel.clone() };
                kernels.push(Listed::new(format!("matmul-hopper-{shape}-pair-{name}"), pair, target));
            }
            kernels.push(Listed::new(format!("matmul-{}-{shape}-{name}", shape.engine), kernel, target));
        }
    }
    for (i, shape) in DOUBLES_SHAPES.into_iter().filter(|shape| shape.suits(target, false)).enumerate() {
        let ((along_k, epilogue), many_segments) = (turn(i, DType::F64), i % 3 == 1 && shape.suits(target, true));
        let kernel =
            Doubles { shape, along_k, paired: [true, i % 2 == 0], many_segments, turned: shape.is_thin(), epilogue };
        kernels.push(Listed::new(format!("matmul-doubles-{shape}"), kernel, target));
    }
    let along = |along_k, wide| Source::Operands { along_k, wide: [wide; 2] };
    for (i, (name, dtype, source)) in [
        ("along", DType::F32, along(true, true)),
        ("across", DType::F32, along(false, true)),
        ("top", DType::F32, Source::Layers),
        ("along", DType::F64, along(true, false)),
        ("across", DType::F16, along(false, true)),
        ("across", DType::BF16, along(false, false)),
    ]
    .into_iter()
    .enumerate()
    {
        let kernel = Vectors {
            dtype,
            source,
            strands_each: if source == along(false, false) { 2 } else { 1 },
            finishes: true,
            streams: i % 2 == 1,
            epilogue: turn(i, dtype).1,
        };
        kernels.push(Listed::new(format!("matmul-vectors-{name}-{dtype}"), kernel, target));
    }
    for (i, tile) in DIRECT_TILES.into_iter().cycle().take(if target.warpgroup_mma { 5 } else { 0 }).enumerate() {
        let (shape, (along_k, epilogue)) = (DirectShape { parts: 3 - i as u32 / 3, tile }, turn(i, DType::F32));
        let name = format!("matmul-direct{}-{}x{}", shape.products(), tile[0], tile[1]);
        kernels.push(Listed::new(name, Direct { shape, along_k, apart: i % 4 == 0, epilogue }, target));
    }
    for (i, shape) in RedoPlan::shapes(target).enumerate() {
        let (along_k, epilogue) = turn(i, DType::F32);
        kernels.push(Listed::new(format!("matmul-redo-{shape}"), Redo { shape, along_k, epilogue }, target));
    }
    kernels
}
