rondo_library(PUBLIC_HEADERS batch.h causal_lm.h lora.h nn.h resnet.h state_dict.h)
target_link_libraries(rondo_models PUBLIC rondo_core rondo_kernels
                      PRIVATE nlohmann_json::nlohmann_json PkgConfig::PCRE2 PkgConfig::UTF8PROC)
target_compile_definitions(rondo_models PRIVATE RONDO_CURL=$<BOOL:${RONDO_CURL}>)
if(RONDO_CURL)
  target_link_libraries(rondo_models PRIVATE CURL::libcurl OpenSSL::Crypto)
endif()
