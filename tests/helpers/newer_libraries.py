"""The tests that the oldest supported libraries skip, by a library and a release with which they pass."""

NEED_NEWER = {
    ("torch", (2, 14)): {
        "its export cannot trace this": [
            "test_arrays.py::test_functions[indexing]",
            "test_arrays.py::test_between_tensors_and_arrays",
            "test_branches.py::test_both_sides[squeeze_of_a_count]",
            "test_detectors.py::test_learned_masks_pasted_at_boxes",
            "test_loops.py::test_an_exported_program_with_a_loop",
            "test_own_faults.py::test_a_size_by_true_division",
            "test_scripted.py::test_a_traced_module_keeps_its_sizes_free",
            "test_narrow.py::test_starts_of_both_signs[length]",
            "test_flex_attention.py::test_a_stored_mask_and_a_compiled_function",
            "test_crops.py::test_the_device_runs_a_crop",
            "test_long_loops.py::test_a_long_loop_stays_a_loop_and_keeps_its_fixed_sizes[fills_a_tensor",
            "test_unseen_paths.py::test_sides_that_are_provably_equal_need_no_branch[padded_and_cropped]",
        ],
        "it cannot run these scans": [
            "test_scans.py::test_a_pointwise_scan_of_fixed_length_needs_no_loop",
            "test_scans.py::test_a_sequential_scan_keeps_the_nesting_of_its_results",
        ],
        "it cannot run these functions on jagged tensors": [
            f"test_jagged_tensors.py::test_a_function_gives_what_pytorch_gives[<lambda>{index}]" for index in (0, 7, 16)
        ],
        "its torchvision resizes bytes with other rounding than Pillow": [
            "test_pictures.py::test_a_question_about_pictures[gemma3]",
            "test_pictures.py::test_any_size_is_prepared_as_by_the_processor[<lambda>4]",
        ],
        "it does not tell the line that fixes an axis": ["test_refusals.py::test_an_axis_that_the_model_fixes"],
        "it writes an older .pt2 format": [
            "test_exported.py::test_guards_keywords_subgraphs_and_output_classes",
            "test_exported.py::test_code_in_the_graph_is_refused[guards_code",
            "test_exported.py::test_pickled_payloads_do_not_run",
            "test_reading.py::test_weights_are_mapped_and_writes_do_not_reach_the_file[exported]",
        ],
        "its export gives a weighted bincount the wrong dtype": [
            "quantization/test_every_entry.py::test_entry[bincount]"
        ],
        "it has no Lanczos resizing": [
            "test_resize.py::test_values_equal_interpolate[lanczos]",
            "test_resizing_bytes.py::test_random_sizes_and_options[lanczos]",
        ],
        "its take_along_dim does not wrap an index": ["test_bad_indices.py::test_each_use_of_an_index"],
        "its flash attention on the CPU takes no grouped heads": [
            "test_every_entry.py::test_entry[attention_with_log_sum]",
            "test_rare_operators.py::test_in_keras_and_with_tflites_builtins[further_results]",
        ],
    },
    ("tensorflow", (2, 22)): {
        "it cannot read a .tflite file back": ["test_versions.py::test_versions_are_tensorflows"],
        "it requires a protobuf that is too old for litert-lm-builder": ["litert_lm/test_files.py"],
        "its own converter slices at most five axes": ["test_tflite.py::test_builtin_operators_suffice[3-False]"],
    },
    ("keras", (3, 16)): {
        "it loses the states of a bidirectional layer": ["test_recurrent.py::test_states_in_and_out_at_any_size[.h5]"],
        "a loaded layer stays in mixed precision": ["test_restore.py::test_half_precision_is_kept_and_its_cost_told"],
    },
    ("ai-edge-litert", (2, 4)): {
        "its accelerator takes fewer operators": [
            f"test_gpu.py::test_all_is_taken[{case}]"
            for case in ("shuffles", "unpooling", "rare operators", "recurrent")
        ],
        "its rsqrt differs at special values": ["test_special_values.py::test_functions_of_one_tensor"],
    },
}
