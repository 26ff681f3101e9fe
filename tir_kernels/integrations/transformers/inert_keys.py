"""The keys of other libraries' quantization configs that cannot change what a checkpoint computes.

Add a key only after reading what its writer does with it on loading. Any key that is not known is refused.
"""

_BY_REASON = {
    "the stored zero points say it": "sym zero_point",
    "the stored tensors say which layers were quantized, and in which dtypes": """
        lm_head modules_to_not_convert modules_in_block_to_quantize block_name_to_quantize quant_block_list
        to_quant_block_names module_name_preceding_first_block ignore targets scale_dtype zp_dtype
        modules_to_convert ignored_layers llm_int8_skip_modules bnb_4bit_use_double_quant bnb_4bit_quant_storage
    """,
    "who wrote the checkpoint": """
        meta provider autoround_version transformers_version model_name_or_path model_file_base_name
        quantization_status global_compression_ratio
    """,
    "the calibration data": """
        dataset tokenizer calibration batch_size train_bs nsamples n_samples seqlen model_seqlen pad_token_id seed
    """,
    "how GPTQ and AWQ chose the codes": """
        damp_percent damp_auto_increment true_sequential static_groups act_group_aware hyb_act mse gptaq foem hessian
        fallback smooth smoother preprocessors scale_search_chunked_activations
    """,
    "how AutoRound chose the codes": """
        iters lr minmax_lr amp gradient_accumulate_steps nblocks enable_minmax_tuning enable_norm_bias_tuning
        enable_quanted_input use_quant_input enable_full_range enable_alg_ext model_free disable_opt_rtn
    """,
    "how compressed-tensors chose the scales": "observer observer_kwargs",
    "how the writer used memory and devices": """
        low_gpu_mem_usage cache_block_outputs offload_to_disk offload_to_disk_path pack_impl parallel_packing device
    """,
    "which kernels the writer's own loader should run": """
        use_exllama disable_exllama exllama_config use_cuda_fp16 max_input_length do_fuse fuse_max_seq_len
        modules_to_fuse dequantize bnb_4bit_compute_dtype llm_int8_enable_fp32_cpu_offload
    """,
    "bitsandbytes reads them only in 8 bits, which are refused": """
        llm_int8_threshold llm_int8_has_fp16_weight
    """,
}
INERT_KEYS = frozenset(key for keys in _BY_REASON.values() for key in keys.split())
